// The dot product of four signed bytes. Include it in place of common.glsl.
#ifdef INTEGER_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif
#include "common.glsl"

#ifdef INTEGER_DOT
// OpSDot on packed bytes, spelt out because Debian 12's compiler has no name for it.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint a, uint b, spirv_literal int format);

int dot_bytes(uint a, uint b)
{
    return packed_dot(a, b, 0);
}
#else
int dot_bytes(uint a, uint b)
{
    ivec4 products = signed_bytes(a) * signed_bytes(b);
    return products.x + products.y + products.z + products.w;
}
#endif
