/* Tries at the start what Vulkan leaves open, and what no test has seen on this driver. */
#include <assert.h>
#include <string.h>

#include "backend/vulkan/record.h"

enum { PROBE_THREADS = 64, TRIAL_ROWS = MATRIX_ROWS, TRIAL_PANELS = 2, TRIAL_COLUMNS = 256 };

static void run(struct vulkan *v, const struct kernel *kernel, const void *args, size_t bytes, const int grid[3])
{
    VkCommandBuffer buffer = commands_next_copy(&v->commands);
    if (buffer)
        pipelines_dispatch(&v->pipelines, buffer, kernel, args, bytes, grid);
    commands_flush(&v->commands);
}

/* With this factor, factor^2 + addend is 2^-24 if it is rounded once, and 0 if twice. */
bool vulkan_probe_arithmetic(struct vulkan *v, bool *fuses, struct error *err)
{
    struct kernel kernel = {&shader_probe, {[THREADS] = PROBE_THREADS}};
    struct probe_args args = {v->commands.staging.address, 1 + 0x1p-12f, -(1 + 0x1p-11f), .half_bits = 1,
                              .reach = (most_slices(v) - 1) * TEAM};
    pipelines_ask(&v->pipelines, &kernel);
    if (!pipelines_compile(&v->pipelines, 1, NULL, err))
        return false;
    run(v, &kernel, &args, sizeof args, (int[3]){1});
    if (!driver_check(&v->driver, "starting", err))
        return false;
    const struct {
        float fma, written_out, least_half, team_sum;
    } *results = (const void *)v->commands.staging.mapped;
    const char *flaw = results->written_out != 0         ? "fuses operations that it was told to keep apart"
                       : results->least_half != 0x1p-24f ? "drops float16's smallest numbers, which scales can be"
                                                         : NULL;
    for (int thread = 0; thread < PROBE_THREADS; thread++) {
        int first = (thread ^ args.reach) / TEAM * TEAM;
        if (results[thread].team_sum != (float)((2 * first + TEAM - 1) * TEAM) / 2)
            flaw = "does not keep neighbouring threads in one subgroup";
    }
    *fuses = results->fma != 0;
    return !flaw || failure(err, "the Vulkan driver of %s %s", v->driver.adapter.properties.deviceName, flaw);
}

/* Any bytes are a panel, and any a run record, so long as the scales are finite and the sums small. */
static void fill_trial(uint32_t *words, size_t count, size_t record_words)
{
    for (size_t i = 0; i < count; i++) {
        size_t place = i < record_words ? i % (RUN_RECORD_BYTES / 4) : 0;
        uint32_t word = (uint32_t)sample_mix(i + 1) & 0xbfffbfff;
        words[i] = place < RUN / 4       ? word
                   : place < RUN / 4 + 2 ? word % 4000 - 2000
                                         : 0x3f800000 + (uint32_t)(i / (run_record_bytes(TRIAL_COLUMNS) / 4));
    }
}

bool vulkan_probe_matrices(struct vulkan *v, bool *agree, struct error *err)
{
    struct kernel tiled = {
        &shader_product_tiled_dot,
        {[THREADS] = TEAM * TILED_PANELS * TILED_TILES, [THREAD_ROWS] = TILE_ROWS, [UNROLL] = 1, [SLICES] = 1}};
    kernel_set_layout(&tiled, LAYOUT_4_MIN_256, NULL);
    struct kernel matrices = tiled;
    kernel_use_matrices(&matrices, &v->driver.adapter, MATRIX_ROWS);
    pipelines_ask(&v->pipelines, &tiled);
    pipelines_ask(&v->pipelines, &matrices);
    if (!pipelines_compile(&v->pipelines, v->threads, v->options.cache_folder, err))
        return false;

    const struct allocation *room = &v->commands.staging;
    struct carver carver = {.base = (void *)(uintptr_t)room->address};
    struct product_args args = {.from_bytes = (int)run_record_bytes(TRIAL_COLUMNS),
                                .panel_bytes = block_bytes(layouts[LAYOUT_4_MIN_256]),
                                .panel_count = TRIAL_PANELS,
                                .columns = TRIAL_COLUMNS,
                                .rows = TRIAL_ROWS,
                                .tile_count = TRIAL_ROWS / TILE_ROWS};
    args.from = carve_address(&carver, TRIAL_ROWS, (size_t)args.from_bytes);
    size_t record_bytes = carver.used;
    args.panels = carve_address(&carver, TRIAL_PANELS, (size_t)args.panel_bytes);
    size_t input_bytes = carver.used;
    struct view want = carve_view(&carver, TRIAL_ROWS, TRIAL_PANELS * PANEL);
    struct view got = carve_view(&carver, TRIAL_ROWS, TRIAL_PANELS * PANEL);
    assert(carver.used <= room->bytes);
    fill_trial((uint32_t *)room->mapped, input_bytes / 4, record_bytes / 4);
    args.to = want;
    run(v, &tiled, &args, sizeof args, (int[3]){args.tile_count / TILED_TILES});
    args.to = got;
    run(v, &matrices, &args, sizeof args, (int[3]){1});
    size_t result_bytes = got.at - want.at;
    *agree = !memcmp(room->mapped + input_bytes, room->mapped + input_bytes + result_bytes, result_bytes);
    return driver_check(&v->driver, "starting", err);
}
