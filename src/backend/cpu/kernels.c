#include "backend/cpu/kernels.h"

#include <pthread.h>

#include "base/alloc.h"

enum {
    CPU_AVX2 = 1 << 0, /* with FMA and F16C */
    CPU_AVX_VNNI = 1 << 1,
    CPU_AVX512 = 1 << 2, /* F, DQ, BW and VL */
    CPU_AVX512_VNNI = 1 << 3,
    CPU_AMX = 1 << 4,
    CPU_DOTPROD = 1 << 5,
    CPU_I8MM = 1 << 6,
    CPU_VBMI = 1 << 7, /* with GFNI */
    UP_TO_VNNI = CPU_AVX2 | CPU_AVX512 | CPU_AVX512_VNNI,
};

static const struct kernel_set kernel_sets[] = {
    {"scalar", 0, &scalar_floats, scalar_multiply, scalar_expand, false},
#if defined(__x86_64__)
    {"avx2", CPU_AVX2, &avx2_floats, avx2_multiply, avx2_expand, true},
    {"avx-vnni", CPU_AVX2 | CPU_AVX_VNNI, &avx2_floats, avx_vnni_multiply, avx2_expand, false},
    {"avx512", CPU_AVX2 | CPU_AVX512, &avx512_floats, avx512_multiply, avx512_expand, true},
    {"avx512-vnni", UP_TO_VNNI, &avx512_floats, avx512_vnni_multiply, avx512_expand, false},
    {"avx512-vbmi", UP_TO_VNNI | CPU_VBMI, &avx512_floats, avx512_vnni_multiply, avx512_vbmi_expand, false},
    {"amx", UP_TO_VNNI | CPU_VBMI | CPU_AMX, &avx512_floats, amx_multiply, avx512_vbmi_expand, false},
#elif defined(__aarch64__)
    {"neon", CPU_DOTPROD, &neon_floats, neon_multiply, neon_expand, false},
    {"i8mm", CPU_DOTPROD | CPU_I8MM, &neon_floats, i8mm_multiply, neon_expand, false},
#endif
};

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A process must ask Linux for the tile registers. */
static bool enable_amx(void)
{
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

static bool has_all(unsigned word, unsigned bits)
{
    return (word & bits) == bits;
}

static unsigned detect_features(void)
{
    /* The registers that the operating system saves, and the feature bits that older compilers do not name. */
    enum { SAVES_YMM = 0x6, SAVES_ZMM = 0xe6, SAVES_TILES = 0x60000, AMX_INT8_TILES = 3 << 24, AVX_VNNI = 1 << 4 };
    unsigned a, b, c, d, saved, features = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d))
        return 0;
    if (b & bit_AVX2)
        features |= CPU_AVX2;
    if (has_all(saved, SAVES_ZMM) && has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        features |= CPU_AVX512;
    if (c & bit_AVX512VNNI)
        features |= CPU_AVX512_VNNI;
    if (has_all(c, bit_AVX512VBMI | bit_GFNI))
        features |= CPU_VBMI;
    if (has_all(saved, SAVES_TILES) && has_all(d, AMX_INT8_TILES) && enable_amx())
        features |= CPU_AMX;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & AVX_VNNI))
        features |= CPU_AVX_VNNI;
    return features;
}
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char *name)
{
    int has = 0;
    return sysctlbyname(name, &has, &(size_t){sizeof has}, NULL, 0) == 0 && has;
}

static unsigned detect_features(void)
{
    return (has_feature("hw.optional.arm.FEAT_DotProd") ? CPU_DOTPROD : 0) |
           (has_feature("hw.optional.arm.FEAT_I8MM") ? CPU_I8MM : 0);
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static unsigned detect_features(void)
{
    enum { DOTPROD = 1 << 20, I8MM = 1 << 13 };
    return (getauxval(AT_HWCAP) & DOTPROD ? CPU_DOTPROD : 0) | (getauxval(AT_HWCAP2) & I8MM ? CPU_I8MM : 0);
}
#else
static unsigned detect_features(void)
{
    return 0;
}
#endif

static unsigned cpu_features;

static void remember_features(void)
{
    cpu_features = detect_features();
}

/* The two sorts of VNNI together mark Sapphire Rapids, Zen 5 and their successors, and AMX marks Intel's. */
enum read_pattern cpu_read_pattern(int rows)
{
    if (!(cpu_features & CPU_AVX512_VNNI) || !(cpu_features & CPU_AVX_VNNI))
        return READ_STREAMS;
    if (cpu_features & CPU_AMX)
        return rows == 1 ? READ_STAGED : READ_STREAMS;
    return READ_ONE_STREAM;
}

const struct kernel_set *kernel_set_at(int index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, remember_features);
    for (size_t i = 0; i < COUNT_OF(kernel_sets); i++)
        if (!(kernel_sets[i].needs & ~cpu_features) && index-- == 0)
            return &kernel_sets[i];
    return NULL;
}
