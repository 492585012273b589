/* No result shows what a thread has prefetched, so these tests follow its choices. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/read_ahead.h"

enum { STEP = READ_AHEAD_STEP, STEPS = 100 };

static const uint8_t memory[STEPS * STEP];

static struct read_range range(int first_step, int steps)
{
    return (struct read_range){memory + first_step * STEP, .size = (size_t)steps * STEP};
}

static long take_step(struct read_ahead *ahead)
{
    const uint8_t *bytes = read_ahead_take(ahead);
    return bytes ? (bytes - memory) / STEP : -1;
}

static void loops_are_taken_in_order_and_pairs_by_turns(void **state)
{
    (void)state;
    struct read_ahead ahead = {.ranges = {{range(10, 2), range(20, 4)}, {range(30, 1)}}};
    static const int steps[] = {10, 20, 11, 21, 22, 23, 30, -1};
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++)
        assert_int_equal(take_step(&ahead), steps[i]);
}

static void every_byte_is_fetched_once(void **state)
{
    (void)state;
    for (int steps = 0; steps <= STEPS; steps++) {
        struct read_ahead ahead = {.ranges = {{range(0, steps)}}};
        int taken[STEPS] = {0};
        for (int i = 0; i < steps; i++) {
            long step = take_step(&ahead);
            assert_in_range(step, 0, steps - 1);
            assert_int_equal(taken[step]++, 0);
        }
        assert_null(read_ahead_take(&ahead));
    }
}

static void half_of_a_range_is_spread_over_all_of_it(void **state)
{
    (void)state;
    struct read_ahead ahead = {.ranges = {{range(0, 64)}}};
    int in_quarter[4] = {0};
    for (int i = 0; i < 32; i++)
        in_quarter[take_step(&ahead) / 16]++;
    assert_memory_equal(in_quarter, ((int[]){8, 8, 8, 8}), sizeof in_quarter);
}

static void a_new_plan_keeps_what_was_fetched(void **state)
{
    (void)state;
    struct read_ahead ahead = {.ranges = {{range(0, 2)}, {range(10, 3)}}};
    for (int i = 0; i < 4; i++)
        read_ahead_take(&ahead);
    read_ahead_renew(&ahead, &(struct read_ahead){.ranges = {{range(20, 1)}, {range(10, 3)}}});
    assert_int_equal(take_step(&ahead), 20);
    assert_int_equal(take_step(&ahead), 12);
    assert_null(read_ahead_take(&ahead));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loops_are_taken_in_order_and_pairs_by_turns),
        cmocka_unit_test(every_byte_is_fetched_once),
        cmocka_unit_test(half_of_a_range_is_spread_over_all_of_it),
        cmocka_unit_test(a_new_plan_keeps_what_was_fetched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
