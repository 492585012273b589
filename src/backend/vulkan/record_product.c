/* The ops that multiply by matrices: products, and the head with its sampling. */
#include "backend/vulkan/record.h"

enum {
    MOST_THREADS = 512,     /* of a workgroup, where the device has so many */
    FEW_BLOCKS = 2048,      /* with no more in a product, a team for each would keep too few loads in flight */
    FEW_WORKGROUPS = 200,   /* likewise */
    WAVE = 64,              /* workgroups are multiples of the largest subgroup */
    ROUND_TERMS = 192,      /* blocks times rows, whose terms fit in shared memory */
    LEAST_MATRIX_ROWS = 3,  /* for cooperative matrices to pay */
    LEAST_EXPERT_ROWS = 12, /* on average, for staging to pay */
    MAX_FEW_ROWS = 32,      /* up to which no dense product is tiled */
};

static const struct loaded_weights *loaded_of(const struct op *op)
{
    return op->weights->loaded;
}

static int columns_of(const struct op *op)
{
    return op->weights->matrices[0].columns;
}

struct product_room {
    uint64_t codes[MAX_PARTS_OF_PRODUCT + 1]; /* the input, as each coded matrix takes it */
    bool quantises[MAX_PARTS_OF_PRODUCT + 1]; /* for that matrix, since nothing before it has */
    struct view sums[2];                      /* of the matrices that the activation takes */
};

static int block_of(const struct op *op, int matrix)
{
    return layouts[loaded_of(op)->matrices[matrix].layout].block;
}

static struct product_room carve_product(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                                         struct carver *carver)
{
    struct product_room room = {0};
    for (int i = 0; i < loaded_of(op)->count; i++) {
        int first = 0;
        while (block_of(op, first) != block_of(op, i))
            first++;
        room.quantises[i] = first == i && block_of(op, i) && block_of(op, i) != v->values[op->in].block;
        room.codes[i] = !room.quantises[i] ? room.codes[first]
                                           : carve_address(carver, (size_t)rows_at_most(v, op->in, plan),
                                                           run_record_bytes(value_of(v, op->in)->width));
    }
    for (int i = 0; i < activated_matrices(op->weights->activation); i++)
        room.sums[i] = carve_view(carver, rows_at_most(v, op->activated, plan), value_of(v, op->activated)->width);
    return room;
}

static void quantise_input(struct recorder *r, const struct op *op, struct product_room *room)
{
    for (int i = 0; i < loaded_of(op)->count; i++) {
        struct elements_args args = {.first = view_of(r->v, op->in)};
        struct emission out = {{{.width = args.first.width}, room->codes[i]}, block_of(op, i), rows_now(r, op->in)};
        if (room->quantises[i])
            record_emitter(r, ((struct kernel){&shader_elements, {[MODE] = ELEMENTS_COPY}}), args, out);
        if (block_of(op, i) && block_of(op, i) == r->v->values[op->in].block)
            room->codes[i] = address_of(r->v, r->v->values[op->in].codes);
    }
    record_barrier(r);
}

/* Deeper unrolling keeps more loads in flight, and more rows leave fewer registers for that. It would only slow a
 * software driver's compiler. */
static int unrolling(const struct recorder *r, struct layout coding, int columns, int rows)
{
    if (is_software(&r->v->driver.adapter))
        return 1;
    if (!coding.block)
        return columns % RUN ? 1 : rows <= 2 ? 8 : 2;
    return MIN(block_runs(coding), rows == 1 ? 8 : rows <= 4 ? 4 : 2);
}

/* An op's matrices are launched together, and a change of pipeline between them costs more than a small one gains. */
static int most_panels(const struct op *op, const struct product_args *args)
{
    int most = args->panel_count;
    for (int i = 0; i < loaded_of(op)->count; i++)
        most = MAX(most, loaded_of(op)->matrices[i].panel_count);
    return most;
}

/* Shares the blocks out evenly over as few rounds as shared memory allows. */
static void size_workgroup(const struct recorder *r, const struct op *op, struct kernel *kernel, struct layout coding,
                           const struct product_args *args)
{
    int32_t *constants = kernel->constants;
    int blocks = DIVIDE_UP(args->columns, coding.block ? coding.block : FLOAT_BLOCK);
    int workgroups = args->tile_count * most_panels(op, args);
    bool is_short = constants[THREAD_ROWS] <= 2;
    if (coding.block == 256 &&
        ((double)workgroups * blocks <= FEW_BLOCKS || (is_short && workgroups < FEW_WORKGROUPS))) {
        constants[SLICES] = MIN(most_slices(r->v), is_short ? 4 : 2);
        constants[UNROLL] = MIN(constants[UNROLL], block_runs(coding) / constants[SLICES]);
    }
    const VkPhysicalDeviceLimits *limits = &r->v->driver.adapter.properties.limits;
    bool large = MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]) >= MOST_THREADS &&
                 (constants[SLICES] > 1 || constants[THREAD_ROWS] == 1);
    int each = TEAM * constants[SLICES];
    int round = DIVIDE_UP(blocks, DIVIDE_UP(blocks, ROUND_TERMS / constants[THREAD_ROWS]));
    int at_once = DIVIDE_UP(round, DIVIDE_UP(round, (large ? MOST_THREADS : ROW_THREADS) / each));
    constants[ROUND_BLOCKS] = round;
    constants[THREADS] = ROUND_UP(at_once * each, WAVE);
}

/* Says which rows meet which of the stack. Returns how many rows a thread takes. */
static int choose_tiles(const struct recorder *r, const struct op *op, struct kernel *kernel, struct product_args *args)
{
    if (!op->routing) {
        int rows = args->rows <= 2 ? args->rows : args->rows <= 4 ? 4 : TILE_ROWS;
        kernel->constants[MODE] = op->weights->heads ? STACK_HEADS : STACK_SINGLE;
        args->tile_count = DIVIDE_UP(args->rows, rows);
        return rows;
    }
    const struct graph_value *routing = value_of(r->v, op->routing);
    struct routing_lists lists = routing_lists_of(r->v, op->routing);
    bool sorted = is_sorted(r, op->routing);
    kernel->constants[MODE] = sorted ? STACK_SORTED : STACK_CHOSEN;
    args->choices = lists.choices, args->tiles = lists.tiles[0], args->order = lists.order;
    args->pairs_per_input = value_of(r->v, op->in)->fan_out ? 1 : routing->fan_out;
    args->tile_count = sorted ? most_tiles(routing, args->rows, TILE_ROWS) : args->rows;
    return sorted ? TILE_ROWS : 1;
}

static bool suits_staging(const struct op *op, struct layout coding, const struct product_args *args)
{
    return coding.block >= RUN && args->columns % STAGED_CHUNK == 0 &&
           (!op->routing || args->rows >= LEAST_EXPERT_ROWS * op->weights->experts);
}

static void multiply_staged(struct recorder *r, const struct op *op, struct kernel *kernel, struct product_args *args)
{
    int rows = staged_rows(r->v);
    if (r->v->path == PATH_MATRIX) {
        kernel_use_matrices(kernel, &r->v->driver.adapter, rows);
    } else {
        kernel->shader = r->v->path == PATH_DOT ? &shader_product_staged_dot : &shader_product_staged;
        kernel->constants[THREADS] = rows / TILE_ROWS * STAGED_SLOTS * TEAM;
        kernel->constants[THREAD_ROWS] = rows;
        kernel->constants[UNROLL] = 1;
    }
    args->tiles = op->routing ? routing_lists_of(r->v, op->routing).tiles[1] : 0;
    args->tile_count =
        op->routing ? most_tiles(value_of(r->v, op->routing), args->rows, rows) : DIVIDE_UP(args->rows, rows);
    record_launch(r, kernel, *args, args->tile_count, DIVIDE_UP(args->panel_count, STAGED_SLOTS), op->weights->heads);
}

/* Shorter blocks would need a barrier for each run, and a compact form's fetches wait for one another. */
static bool suits_few_on_matrices(const struct recorder *r, const struct op *op, const struct loaded_matrix *matrix,
                                  int rows)
{
    return r->v->path == PATH_MATRIX && !op->routing && layouts[matrix->layout].block == 256 && !matrix->form &&
           rows >= LEAST_MATRIX_ROWS;
}

static void multiply_few_on_matrices(struct recorder *r, const struct op *op, struct kernel *kernel,
                                     const struct product_args *args)
{
    const struct adapter *adapter = &r->v->driver.adapter;
    int rows = MAX(args->rows <= TILE_ROWS ? TILE_ROWS : 2 * TILE_ROWS, adapter->matrices.least_n);
    kernel_use_matrices(kernel, adapter, rows);
    record_launch(r, kernel, *args, DIVIDE_UP(args->rows, rows), args->panel_count, op->weights->heads);
}

static void multiply(struct recorder *r, const struct op *op, int index, uint64_t codes, struct view to, bool adds)
{
    const struct loaded_matrix *matrix = &loaded_of(op)->matrices[index];
    struct layout coding = layouts[matrix->layout];
    struct view in = view_of(r->v, op->in);
    int heads = MAX(op->weights->heads, 1), carried = op->weights->heads ? op->product.carried : 0;
    struct product_args args = {
        .to = to,
        .from = coding.block ? codes : in.at,
        .panels = matrix->panels,
        .grid = matrix->grid,
        .row_scales = matrix->row_scales,
        .biases = matrix->biases,
        .from_bytes = coding.block ? (int)run_record_bytes(in.width) : in.stride * (int)sizeof(float),
        .panel_bytes = matrix->panel_bytes,
        .stack_panels = matrix->panel_count,
        .panel_count = op->kind == OP_SAMPLE ? DIVIDE_UP(op->sample.vocabulary, PANEL) : matrix->panel_count,
        .columns = columns_of(op),
        .rows = rows_now(r, op->routing ? op->routing : op->in),
        .adds = adds,
        .head_to_columns = matrix->panel_count * PANEL + carried,
    };
    args.head_from_bytes = (coding.block ? args.from_bytes : in.width * (int)sizeof(float)) / heads;
    struct kernel kernel = {.constants[SLICES] = 1};
    kernel_set_layout(&kernel, matrix->layout, matrix->form);
    int rows = kernel.constants[THREAD_ROWS] = choose_tiles(r, op, &kernel, &args);
    kernel.constants[UNROLL] = matrix->grid ? 1 : unrolling(r, coding, args.columns, rows); /* a run is 32 look-ups */
    record_work(r,
                (coding.block ? 1.0 : 4.0) * heads * args.tile_count * rows * args.panel_count * PANEL * args.columns);

    bool dots = r->v->path >= PATH_DOT && coding.block;
    double tiles =
        rows == TILE_ROWS && args.rows > MAX_FEW_ROWS ? (double)args.tile_count * args.panel_count * heads : 0;
    int staged_from = r->v->path == PATH_MATRIX ? DIVIDE_UP(r->v->options.tiled_from, 2) : r->v->options.tiled_from;
    if (tiles >= staged_from && suits_staging(op, coding, &args)) {
        multiply_staged(r, op, &kernel, &args);
        return;
    }
    if (suits_few_on_matrices(r, op, matrix, args.rows)) {
        multiply_few_on_matrices(r, op, &kernel, &args);
        return;
    }
    if (tiles >= r->v->options.tiled_from) {
        kernel.shader = dots ? &shader_product_tiled_dot : &shader_product_tiled;
        kernel.constants[THREADS] = TEAM * TILED_PANELS * TILED_TILES;
        record_launch(r, &kernel, args, DIVIDE_UP(args.tile_count, TILED_TILES),
                      DIVIDE_UP(args.panel_count, TILED_PANELS), heads);
        return;
    }
    kernel.shader = dots ? &shader_product_few_dot : &shader_product_few;
    size_workgroup(r, op, &kernel, coding, &args);
    record_launch(r, &kernel, args, args.panel_count, args.tile_count, heads);
}

/* Where rows have no padding, each head of each is a row of one copy. */
static void carry_columns(struct recorder *r, const struct op *op)
{
    int heads = op->weights->heads, carried = op->product.carried;
    struct view in = view_of(r->v, op->in), out = view_of(r->v, op->out);
    bool is_dense = in.stride == in.width && out.stride == out.width;
    int together = is_dense && rows_now(r, op->in) * heads <= MAX_GRID ? heads : 1;
    in.stride /= together, out.stride /= together;
    for (int end = 1; end <= heads / together; end++) {
        struct elements_args args = {.first = view_from(in, end * in.width / heads - carried, carried)};
        struct target to = {.floats = view_from(out, end * out.width / heads - carried, carried)};
        record_emitter(r, ((struct kernel){&shader_elements, {[MODE] = ELEMENTS_COPY}}), args,
                       ((struct emission){to, 0, rows_now(r, op->in) * together}));
    }
}

static void record_product(struct recorder *r, const struct op *op)
{
    struct carver carver = workspace_carver(r->v, op);
    struct product_room room = carve_product(r->v, op, &r->v->device.plan, &carver);
    int activated = activated_matrices(op->weights->activation);
    quantise_input(r, op, &room);
    for (int i = loaded_of(op)->count - 1; i >= op->product.first_wanted; i--) { /* small ones last longest */
        struct view to = i < activated ? room.sums[i]
                         : op->fused   ? view_of(r->v, op[1].out)
                                       : view_of_column(r->v, op->out, (struct column){i, 0}, 0);
        multiply(r, op, i, room.codes[i], to, op->fused && op[1].residual);
    }
    if (op->weights->heads && op->product.carried)
        carry_columns(r, op);
    if (!activated)
        return;
    struct kernel kernel = {&shader_elements, {[MODE] = ELEMENTS_ACTIVATE, [ACTIVATION] = op->weights->activation}};
    struct elements_args args = {.first = room.sums[0], .second = room.sums[1]};
    record_barrier(r);
    record_emitter(r, kernel, args, emission_of(r, op->activated));
}

static void measure_product(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                            struct carver *carver)
{
    carve_product(v, op, plan, carver);
}

const struct vulkan_op vulkan_product = {measure_product, .record = record_product};

static struct sample_args carve_sampling(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                                         struct carver *carver)
{
    int outputs = rows_at_most(v, op->in, plan), vocabulary = op->sample.vocabulary;
    struct sample_args args = {.logits = carve_view(carver, outputs, vocabulary)};
    args.scores = carve_view(carver, outputs, vocabulary).at;
    args.candidates = carve_view(carver, outputs, vocabulary).at;
    args.peaks = carve_view(carver, 2 * outputs, DIVIDE_UP(vocabulary, SCORE_CHUNK)).at;
    return args;
}

struct view logits_of(const struct vulkan *v, const struct op *op)
{
    return carve_sampling(v, op, &v->device.plan, &(struct carver){.base = op->workspace}).logits;
}

static void record_sample(struct recorder *r, const struct op *op)
{
    struct carver carver = workspace_carver(r->v, op);
    struct sample_args args = carve_sampling(r->v, op, &r->v->device.plan, &carver);
    struct product_room room = carve_product(r->v, op, &r->v->device.plan, &carver);
    quantise_input(r, op, &room);
    multiply(r, op, 0, room.codes[0], args.logits, false);
    args.hidden = view_of(r->v, op->second);
    args.outputs = r->tables.outputs;
    args.results = r->v->results.address;
    args.hidden_out = args.results + hidden_results_offset(r->v);
    args.softcap = op->sample.softcap;
    struct kernel kernel = {&shader_score, {[THREADS] = SCORE_CHUNK}};
    record_barrier(r);
    record_launch(r, &kernel, args, DIVIDE_UP(op->sample.vocabulary, SCORE_CHUNK), r->shape.outputs);
    kernel.shader = &shader_sample;
    record_barrier(r);
    record_launch(r, &kernel, args, 1, r->shape.outputs);
}

static void measure_sample(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                           struct carver *carver)
{
    carve_sampling(v, op, plan, carver);
    carve_product(v, op, plan, carver);
}

const struct vulkan_op vulkan_sample = {measure_sample, .record = record_sample};
