/* The ops that keep a state: scans, token shifts and short convolutions. */
#include "backend/vulkan/record.h"

enum { MAX_SHORT_ROWS = 32 }; /* up to which a scan gains more by few registers than by unrolling */

struct history history_of(const struct recorder *r, const struct state_pool *pool, struct view rows, int kept,
                          int log_width)
{
    return (struct history){rows,
                            r->tables.turns,
                            r->tables.spans,
                            .state_offset = pool_offset(r->v, pool),
                            .log_offset = (int)(pool->log - memory_region_start(&r->v->memory, REGION_LOG)),
                            kept,
                            log_width};
}

void record_remember(struct recorder *r, struct history history)
{
    struct kernel kernel = {&shader_remember, {[THREADS] = ROW_THREADS}};
    record_launch(r, &kernel, history, DIVIDE_UP(history.log_width, 4 * ROW_THREADS), r->shape.spans);
}

/* A scan's state is each head's, and then the convolution's rows. Its log rows start at the channels. */
static size_t heads_bytes(const struct scan_op *scan)
{
    return (size_t)scan->heads * (size_t)scan->value_size * (size_t)scan->key_size * sizeof(float);
}

static int logged_column(const struct vulkan *v, const struct op *op, struct column column)
{
    const int *parts = v->values[op->in].parts;
    return parts[column.part] + column.first - (parts[op->scan.channels.part] + op->scan.channels.first);
}

static int logged_width(const struct vulkan *v, const struct op *op)
{
    int last = MAX(logged_column(v, op, op->scan.alphas), logged_column(v, op, op->scan.betas));
    return ROUND_UP(last + op->scan.heads, 4);
}

static void size_scan(const struct vulkan *v, const struct op *op)
{
    const struct scan_op *scan = &op->scan;
    op->pool->bytes = heads_bytes(scan) + (size_t)((scan->taps - 1) * scan_channels(scan)) * sizeof(float);
    op->pool->log_bytes = (size_t)logged_width(v, op) * sizeof(float);
}

static struct scan_args carve_scan(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                                   struct carver *carver)
{
    int rows = rows_at_most(v, op->in, plan), turns = rows + rounded_replays(plan->log_rows);
    struct scan_args args = {.prepared = carve_view(carver, turns, scan_channels(&op->scan) + 2 * op->scan.heads)};
    args.scanned = carve_view(carver, rows, op->scan.heads * op->scan.value_size);
    return args;
}

static void measure_scan(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                         struct carver *carver)
{
    carve_scan(v, op, plan, carver);
}

static struct kernel scan_kernel(const struct scan_op *scan, const struct shader *shader, int threads)
{
    return (struct kernel){shader,
                           {[THREADS] = threads,
                            [MODE] = scan->rule == SCAN_MAMBA2 ? RULE_MAMBA : RULE_DELTA,
                            [HEADS] = scan->heads,
                            [KV_HEADS] = scan->key_heads,
                            [KEY_SIZE] = scan->key_size,
                            [VALUE_SIZE] = scan->value_size}};
}

static void prepare_turns(struct recorder *r, const struct op *op, struct history channels, struct view prepared)
{
    const struct scan_op *scan = &op->scan;
    struct scan_prepare_args args = {
        .channels = channels,
        .prepared = prepared,
        .conv = vector_address(scan->conv),
        .conv_bias = vector_address(scan->conv_bias),
        .decay_rate = vector_address(scan->decay_rate),
        .alpha_bias = vector_address(scan->alpha_bias),
        .betas = logged_column(r->v, op, scan->betas),
        .alphas = logged_column(r->v, op, scan->alphas),
        .query_channel = scan->query_channel,
        .key_channel = scan->key_channel,
        .step_min = scan->step_min,
        .step_max = scan->step_max,
    };
    struct kernel kernel = scan_kernel(scan, &shader_scan_prepare, scan->key_size);
    record_launch(r, &kernel, args, DIVIDE_UP(channels.rows.width, scan->key_size), r->shape.rows + r->shape.replayed);
}

static void record_scan(struct recorder *r, const struct op *op)
{
    const struct scan_op *scan = &op->scan;
    struct carver carver = workspace_carver(r->v, op);
    struct scan_args args = carve_scan(r->v, op, &r->v->device.plan, &carver);
    struct history channels = history_of(r, op->pool, view_of_column(r->v, op->in, scan->channels, scan_channels(scan)),
                                         scan->taps - 1, logged_width(r->v, op));
    args.spans = r->tables.spans, args.skip = vector_address(scan->skip);
    args.state_offset = channels.state_offset, args.channels = channels.rows.width;
    args.query_channel = scan->query_channel, args.key_channel = scan->key_channel;
    args.value_channel = scan->value_channel, args.heads_tiled = scan->heads_tiled;
    channels.state_offset += (int)heads_bytes(scan);
    prepare_turns(r, op, channels, args.prepared);
    record_barrier(r);

    int width = args.scanned.width, columns = scan->value_size % 16 ? 8 : 16; /* of a workgroup */
    struct kernel kernel = scan_kernel(scan, &shader_scan, columns * TEAM);
    kernel.constants[UNROLL] = r->shape.rows <= MAX_SHORT_ROWS ? 1 : is_software(&r->v->driver.adapter) ? 2 : TEAM;
    record_work(r, 16.0 * r->shape.rows * width * scan->key_size);
    record_remember(r, channels);
    record_launch(r, &kernel, args, width / columns, r->shape.spans);
    record_barrier(r);

    struct scan_finish_args finish = {.scanned = args.scanned,
                                      .gates = view_of_column(r->v, op->in, scan->gates, width),
                                      .weight = vector_address(scan->output_norm),
                                      .epsilon = scan->epsilon,
                                      .sigmoid_gate = scan->sigmoid_gate};
    kernel = scan_kernel(scan, &shader_scan_finish, 0);
    kernel.constants[NORMED_COLUMNS] = scan->rule == SCAN_MAMBA2 ? width / scan->key_heads : scan->value_size;
    record_emitter(r, kernel, finish, emission_of(r, op->out));
}

const struct vulkan_op vulkan_scan = {measure_scan, record_scan, size_scan, .emits = true};

static void size_token_shift(const struct vulkan *v, const struct op *op)
{
    (void)v;
    op->pool->bytes = op->pool->log_bytes = (size_t)op->token_shift.width * sizeof(float);
}

static void record_token_shift(struct recorder *r, const struct op *op)
{
    const struct token_shift_op *shift = &op->token_shift;
    int width = shift->norm.count;
    struct emission out = emission_of(r, op->out);
    struct norm_args args = {.from.rows = view_of(r->v, op->in),
                             .weight = vector_address(shift->norm),
                             .rows = r->tables.rows,
                             .epsilon = shift->epsilon,
                             .group = width,
                             .hidden_first = shift->first};
    out.to.floats.width = width;
    record_emitter(r, ((struct kernel){&shader_norm, {[MODE] = NORM_ROW}}), args, out);

    args.from = history_of(r, op->pool, view_from(view_of(r->v, op->second), shift->first, width), 1, width);
    args.from.state_offset += shift->first * (int)sizeof(float);
    args.from.log_offset += shift->first * (int)sizeof(float);
    args.weight = vector_address(shift->previous_norm);
    out.to.floats = view_from(out.to.floats, width, width);
    record_emitter(r, ((struct kernel){&shader_norm, {[MODE] = NORM_PREVIOUS_ROW}}), args, out);
    record_barrier(r);
    if (op->second)
        record_remember(r, args.from);
}

const struct vulkan_op vulkan_token_shift = {.record = record_token_shift, size_token_shift};

static int rows_kept(const struct short_conv_op *conv)
{
    return (conv->taps - 1) * conv->dilation;
}

static void size_short_conv(const struct vulkan *v, const struct op *op)
{
    op->pool->log_bytes = (size_t)value_of(v, op->out)->width * sizeof(float);
    op->pool->bytes = (size_t)rows_kept(&op->short_conv) * op->pool->log_bytes;
}

static void record_short_conv(struct recorder *r, const struct op *op)
{
    const struct short_conv_op *conv = &op->short_conv;
    int width = value_of(r->v, op->out)->width;
    struct view in = view_from(view_of(r->v, op->in), 0, width);
    struct short_conv_args args = {.from = history_of(r, op->pool, in, rows_kept(conv), width),
                                   .rows = r->tables.rows,
                                   .weights = vector_address(conv->weights),
                                   .taps = conv->taps,
                                   .dilation = conv->dilation};
    if (conv->rule == CONV_GATED) { /* the convolution's input takes the place of its first factor */
        struct elements_args gate = {.first = in, .second = view_from(in, 2 * width, width), .factor = 1};
        record_emitter(r, ((struct kernel){&shader_elements, {[MODE] = ELEMENTS_SCALE}}), gate,
                       ((struct emission){{in, 0}, 0, r->shape.rows}));
        record_barrier(r);
        args.gates = view_from(in, width, width);
    }
    record_emitter(r, (struct kernel){.shader = &shader_short_conv}, args, emission_of(r, op->out));
    record_barrier(r);
    record_remember(r, args.from);
}

const struct vulkan_op vulkan_short_conv = {.record = record_short_conv, size_short_conv, .emits = true};
