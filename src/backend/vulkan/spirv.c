#include "backend/vulkan/spirv.h"

#include <stdbool.h>
#include <string.h>

#include "base/alloc.h"

/* From the SPIR-V specification. An instruction's first word is its length above its opcode. */
enum { HEADER_WORDS = 5, DECORATION_WORDS = 3, NO_CONTRACTION = 42, GLSL_FMA = 50 };
enum { EXT_INST = 12, DECORATE = 71, F_ADD = 129, F_SUB = 131, F_MUL = 133, F_DIV = 136, VECTOR_TIMES_SCALAR = 142 };

static uint32_t opcode_of(const uint32_t *instruction)
{
    return instruction[0] & 0xffff;
}

static bool is_arithmetic(const uint32_t *instruction)
{
    uint32_t opcode = opcode_of(instruction);
    return opcode == F_ADD || opcode == F_SUB || opcode == F_MUL || opcode == F_DIV || opcode == VECTOR_TIMES_SCALAR ||
           (opcode == EXT_INST && instruction[4] == GLSL_FMA);
}

/* GLSL's `precise` would do it for one variable at a time, and none may be forgotten. */
uint32_t *spirv_forbid_contraction(const uint32_t *words, size_t *bytes)
{
    const uint32_t *end = words + *bytes / sizeof *words, *decorations = words + HEADER_WORDS;
    while (opcode_of(decorations) != DECORATE)
        decorations += *decorations >> 16;
    uint32_t *copy = memcpy(xcalloc(2, *bytes), words, *bytes), *next = copy + (decorations - words);
    for (const uint32_t *instruction = decorations; instruction < end; instruction += *instruction >> 16) {
        if (is_arithmetic(instruction)) {
            *next++ = DECORATION_WORDS << 16 | DECORATE;
            *next++ = instruction[2];
            *next++ = NO_CONTRACTION;
        }
    }
    memcpy(next, decorations, (size_t)(end - decorations) * sizeof *words);
    *bytes = (size_t)(next - copy + (end - decorations)) * sizeof *words;
    return copy;
}
