#include "cpu_peak.h"

#include <stdalign.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"

#ifdef __x86_64__
struct probe {
    const char *kernels;
    void (*run)(void);
    double multiply_adds; /* in one run */
};

enum { ROUNDS = 1 << 17, CHAINS = 12, TILE_ROUNDS = 1 << 13, TILE_CHAINS = 6 };
enum { THREAD_RUNS = 64 }; /* many, so that a faster thread takes more, as it does in a model */

/* `body` is repeated for each of 12 accumulators, which it names as \n. */
#define DEFINE_PROBE(name, body)                                                                                       \
    static void name(void)                                                                                             \
    {                                                                                                                  \
        for (int i = 0; i < ROUNDS; i++)                                                                               \
            __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" body "\n.endr" ::                                    \
                                 : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",     \
                                   "xmm10", "xmm11", "xmm12");                                                         \
        __asm__ volatile("vzeroupper");                                                                                \
    }

/* Without VNNI the least that a product needs is one multiply and one 16-bit add. */
DEFINE_PROBE(run_avx2, "vpmaddubsw %%ymm13, %%ymm14, %%ymm12\nvpaddw %%ymm12, %%ymm\\n, %%ymm\\n")
DEFINE_PROBE(run_avx512, "vpmaddubsw %%zmm13, %%zmm14, %%zmm12\nvpaddw %%zmm12, %%zmm\\n, %%zmm\\n")
DEFINE_PROBE(run_avx_vnni, "%{vex%} vpdpbusd %%ymm13, %%ymm14, %%ymm\\n")
DEFINE_PROBE(run_avx512_vnni, "vpdpbusd %%zmm13, %%zmm14, %%zmm\\n")

static void run_amx(void)
{
    alignas(64) uint8_t config[64] = {1};
    for (int tile = 0; tile < 8; tile++) {
        config[16 + 2 * tile] = 64;
        config[48 + tile] = 16;
    }
    __asm__ volatile("ldtilecfg %0" : : "m"(config));
    for (int i = 0; i < TILE_ROUNDS; i++)
        __asm__ volatile(".irp n,0,1,2,3,4,5\ntdpbssd %%tmm6, %%tmm7, %%tmm\\n\n.endr" ::);
    __asm__ volatile("tilerelease");
}

static void run_task(void *context, int task, int thread)
{
    (void)task, (void)thread;
    ((const struct probe *)context)->run();
}

double int8_peak_measure(struct pool *pool, const char *kernels)
{
    static struct probe probes[] = {
        {"avx2", run_avx2, 32.0 * CHAINS * ROUNDS},
        {"avx-vnni", run_avx_vnni, 32.0 * CHAINS * ROUNDS},
        {"avx512", run_avx512, 64.0 * CHAINS * ROUNDS},
        {"avx512-vnni", run_avx512_vnni, 64.0 * CHAINS * ROUNDS},
        {"avx512-vbmi", run_avx512_vnni, 64.0 * CHAINS * ROUNDS},
        {"amx", run_amx, 16.0 * 16 * 64 * TILE_CHAINS * TILE_ROUNDS},
    };
    for (struct probe *probe = probes; probe < probes + COUNT_OF(probes); probe++) {
        if (!strcmp(kernels, probe->kernels)) {
            int runs = pool_threads(pool) * THREAD_RUNS;
            double start = clock_seconds();
            pool_for(pool, runs, run_task, probe);
            return runs * probe->multiply_adds / (clock_seconds() - start);
        }
    }
    return 0;
}
#else
double int8_peak_measure(struct pool *pool, const char *kernels)
{
    (void)pool, (void)kernels;
    return 0;
}
#endif
