#include "backend/cuda/matmul_plan.h"

#include "base/alloc.h"

enum { BLOCK_OVERHEAD_BYTES = 2304 }; /* shared memory that the driver, the barriers and alignment take */
enum { WARM_BYTES = 4 << 20 }; /* of the next matrix, fetched into L2 ahead; more slows the product that fetches it */

static int divide_work(struct matmul_plan *plan, const struct matmul_args *args)
{
    plan->row_tiles = args->tiles ? args->expected_tiles : DIVIDE_UP(args->rows, plan->width);
    plan->groups = 0;
    for (int i = 0; i < args->matrix.part_count; i++) {
        int end = i + 1 < args->matrix.part_count ? args->matrix.parts[i + 1].first_row : args->matrix.rows;
        struct format format = format_of(args->matrix.parts[i].form);
        plan->parts[i] = (struct part_share){plan->groups, (end - args->matrix.parts[i].first_row) / TILE_ROWS,
                                             4 * chunk_bytes(format), BLOCK_COLUMNS / chunk_columns(format)};
        plan->groups += DIVIDE_UP(plan->parts[i].tiles, plan->tiles);
    }
    plan->segments = plan->fold ? 1 : args->matrix.segments;
    plan->items = plan->row_tiles * plan->segments * plan->groups;
    plan->read_once = plan->row_tiles == 1 || (args->tiles && plan->width == 8);
    return plan->items;
}

/* The widest tile decodes each weight least often, but may leave multiprocessors idle in the last round. */
static void choose_wide_tile(struct matmul_plan *plan, const struct launch *launch, const struct matmul_args *args)
{
    struct matmul_plan widest = *plan;
    widest.width = 256;
    int rounds = DIVIDE_UP(divide_work(plan, args), launch->multiprocessors);
    int widest_rounds = DIVIDE_UP(divide_work(&widest, args), launch->multiprocessors);
    if (!plan->fold && 18 * widest_rounds <= 10 * rounds) /* its round takes 1.8 times as long */
        *plan = widest;
}

/* With one thread block on each multiprocessor, none has more than its share, and all its tiles share one read of the
 * input. That needs room for a ring of some depth. False if no group is large enough for so few rounds. */
static bool choose_large_groups(struct matmul_plan *plan, const struct launch *launch, const struct matmul_args *args,
                                int rounds)
{
    enum { LEAST_STAGES = 4 };
    struct matmul_plan tried = *plan;
    int most = MIN(most_tiles(plan->width, launch->hopper),
                   launch->shared_limit / (LEAST_STAGES * 4 * args->matrix.largest_chunk));
    for (tried.tiles = 1; tried.tiles <= most; tried.tiles++) {
        if (divide_work(&tried, args) <= rounds * launch->multiprocessors) {
            *plan = tried;
            return true;
        }
    }
    return false;
}

static void choose_tile(struct matmul_plan *plan, const struct launch *launch, const struct matmul_args *args)
{
    plan->fold = args->matrix.segments > 1 && args->rows > MAX_SEGMENTED_ROWS;
    plan->width = 8;
    while (plan->width < MIN(args->tiles ? args->tile_width : args->rows, 128))
        plan->width *= 2;
    /* Two tiles share one read of the input, but one tile at a time spreads a small matrix more evenly. */
    plan->tiles = 2;
    int enough = launch->multiprocessors * (plan->width > 16 ? 9 : args->tiles ? 30 : 45) / 10;
    if (plan->width < 128 && divide_work(plan, args) < enough)
        plan->tiles = 1;
    if (plan->width < 128 && !args->tiles && !choose_large_groups(plan, launch, args, 1) && plan->width == 64)
        choose_large_groups(plan, launch, args, 2);
    if (plan->width == 128 && launch->hopper && !args->tiles)
        choose_wide_tile(plan, launch, args);
    divide_work(plan, args);
}

static int ring_bytes(const struct matmul_plan *plan)
{
    return plan->input_stages * input_stage_slices(plan->width) * plan->width * SLICE_BYTES +
           plan->weight_stages * plan->weight_stage_bytes;
}

/* Deepens whichever ring holds fewer columns, while there is room. Weights come from further away. */
static void choose_stages(struct matmul_plan *plan, int room, int most_stages)
{
    for (;;) {
        struct matmul_plan deeper = *plan;
        int input_slices = plan->input_stages * input_stage_slices(plan->width);
        if (plan->input_stages < most_stages && input_slices < 4 * (plan->weight_stages - 1) + 2 * (plan->width >= 64))
            deeper.input_stages++;
        else
            deeper.weight_stages++;
        if (deeper.weight_stages > most_stages || ring_bytes(&deeper) > room)
            break;
        *plan = deeper;
    }
    plan->shared_bytes = ring_bytes(plan);
}

/* A small matrix is fetched while small kernels run, and so at a pace that holds them up less. */
static void choose_pace(struct matmul_plan *plan, const struct matmul_args *args, int resident)
{
    enum { LEAST_BYTES = 3 << 20, MOST_BYTES = 9 << 20 }; /* on their way to all thread blocks together */
    int bytes = (int)MAX(LEAST_BYTES, MIN(args->matrix.bytes / 4, MOST_BYTES));
    int stage_bytes = plan->blocks * plan->weight_stage_bytes;
    int stages = MAX((bytes + stage_bytes / 2) / stage_bytes, DIVIDE_UP(2, resident));
    plan->stages_in_flight = plan->width <= 64 ? MIN(stages, plan->weight_stages) : plan->weight_stages;
}

static void choose_residency(struct matmul_plan *plan, const struct launch *launch, const struct matmul_args *args)
{
    plan->weight_stage_bytes = plan->tiles * 4 * args->matrix.largest_chunk;
    plan->input_stages = plan->weight_stages = 2;
    int most_warps = ROUND_UP(4 * most_tiles(plan->width, launch->hopper) + 2, 4);
    int by_registers = most_warps / (4 * plan->tiles + 2);
    int by_memory = MAX(1, launch->shared_limit / (ring_bytes(plan) + BLOCK_OVERHEAD_BYTES));
    /* Every thread block takes equally many items, so that none runs on alone. */
    int rounds = DIVIDE_UP(plan->items, MIN(by_registers, by_memory) * launch->multiprocessors);
    plan->blocks = DIVIDE_UP(plan->items, rounds);
    int resident = DIVIDE_UP(plan->blocks, launch->multiprocessors);
    /* With no stage to spare, a small product of experts fits beside the one before, and fetches while that runs. */
    int useful =
        args->tiles && plan->width == 8 ? rounds * args->matrix.blocks * plan->parts[0].block_chunks : MAX_STAGES;
    choose_stages(plan, launch->shared_limit / resident - BLOCK_OVERHEAD_BYTES, MIN(useful, MAX_STAGES));
    choose_pace(plan, args, resident);
}

static void choose_warming(struct matmul_plan *plan, const struct packed_matrix *next)
{
    const struct matrix_part *part = &next->parts[0];
    bool whole = next->bytes <= WARM_BYTES; /* its parts lie one after another */
    int rows = next->part_count > 1 && !whole ? next->parts[1].first_row : next->rows;
    plan->warm.start = part->tiles;
    plan->warm.runs = rows / TILE_ROWS * next->segments;
    plan->warm.stride = (whole ? next->bytes : part->bytes) / (size_t)plan->warm.runs / 16 * 16;
    plan->warm.bytes = (int)MIN(plan->warm.stride, (size_t)(WARM_BYTES / plan->warm.runs / 16 * 16));
}

bool matmul_takes_strips(const struct launch *launch, const struct matmul_args *args)
{
    enum { STRIP_WARPS_EACH = 8 }; /* half of a multiprocessor's registers, so they fit beside the previous kernel */
    const struct packed_matrix *matrix = &args->matrix;
    return !args->tiles && args->rows <= 8 && strip_warps(matrix) <= MAX_STRIP_WARPS &&
           matrix->rows / STRIP_ROWS * matrix->blocks <= STRIP_WARPS_EACH * launch->multiprocessors;
}

static bool has_common_forms(const struct matmul_args *args)
{
    for (int i = 0; args && i < args->matrix.part_count; i++)
        if (!is_common_form(args->matrix.parts[i].form))
            return false;
    return true;
}

int launch_matmul(const struct launch *launch, const struct matmul_args *args)
{
    struct matmul_plan plan = {.traced = {.name = args->name, .stacked = args->tiles, .guesses = !!args->guess.tiles}};
    plan.traced.weight_bytes = (double)args->matrix.bytes / args->matrix.stack;
    plan.traced.flops = 2.0 * args->rows * args->matrix.rows * args->matrix.blocks * BLOCK_COLUMNS;
    if (args->next && args->next->stack == 1 /* not experts */ && args->rows <= 64)
        choose_warming(&plan, args->next);
    plan.common = launch->hopper && has_common_forms(args) && has_common_forms(args->next_router);
    if (matmul_takes_strips(launch, args)) {
        start_matmul_strips(launch, args, &plan);
        return args->matrix.segments;
    }
    choose_tile(&plan, launch, args);
    choose_residency(&plan, launch, args);
    plan.common &= plan.width == 8;
    if (launch->hopper)
        start_matmul_hopper(launch, args, &plan);
    else
        start_matmul_portable(launch, args, &plan);
    return plan.segments;
}
