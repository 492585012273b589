#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "backend/cpu/shares.h"

enum { MAX_THREADS = 40, SMALL = 36864, LARGE = 262144, GATED = 16, PANELS = GATED + 8 };

/* A mixture's router in float32, in one loop with the shared expert's gate and up projections in 4 bits. */
static const struct packed_matrix small = {.panel_bytes = SMALL}, large = {.panel_bytes = LARGE};
static const struct projection projections[] = {{&small, &small, .panels = GATED}, {&large, .panels = PANELS - GATED}};

static long bytes_before(int task)
{
    long bytes = 0;
    for (int i = 0; i < task; i++)
        bytes += i % PANELS < GATED ? 2 * SMALL : LARGE;
    return bytes;
}

static void shares_begin_within_half_a_task_of_even_bytes(void **state)
{
    (void)state;
    for (int threads = 1; threads <= MAX_THREADS; threads++) {
        for (int chunks = 0; chunks < 5; chunks++) {
            int starts[MAX_THREADS + 1];
            cut_shares(projections, PANELS, chunks, threads, starts);
            assert_int_equal(starts[0], 0);
            assert_int_equal(starts[threads], chunks * PANELS);
            for (int i = 0; i < threads; i++) {
                long gap = bytes_before(starts[i]) - bytes_before(chunks * PANELS) * i / threads;
                assert_true(starts[i] <= starts[i + 1]);
                assert_true(gap >= -LARGE / 2 && gap <= LARGE / 2);
            }
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(shares_begin_within_half_a_task_of_even_bytes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
