#include "engine/plan.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/system.h"
#include "engine/drafter.h"
#include "vision/vision.h"

enum {
    DEFAULT_PARALLEL = 16,
    QUEUED_PER_RUNNING = 8,
    MIN_QUEUE = 64,
    MAX_CHECKPOINTS = 1024, /* in one tier, since each eviction scores them all */
    FEW_CHECKPOINTS = 4,
    MAX_PAGES = 1 << 20,
    MIN_USEFUL_GPU_PAGES = 1 << 14,
    MIN_CHECKPOINT_INTERVAL = 256,
    MAX_EMBEDDING_BYTES = 1 << 30,
    CPU_SCORED_ROWS = 256,
    GPU_SCORED_ROWS = 64, /* there each output holds the whole vocabulary's logits */
};

static double mebibytes(size_t bytes)
{
    return (double)bytes / (1 << 20);
}

static size_t minus(size_t bytes, size_t taken)
{
    return bytes - MIN(bytes, taken);
}

static size_t within_share(size_t bytes, size_t share)
{
    return share ? MIN(bytes, share) : bytes;
}

static int slots_in(size_t bytes, size_t slot_bytes, int most)
{
    return slot_bytes ? (int)MIN(bytes / slot_bytes, (size_t)most) : 0;
}

/* States get up to half. The split is fixed, since touched memory stays resident: if each kind could grow to the whole
 * budget in turn, together they would hold twice that. */
static void split_budget(const struct backend *backend, size_t bytes, int slots[2])
{
    const size_t *slot_bytes = backend->slot_bytes;
    slots[SLOT_STATE] = slots_in(bytes / 2, slot_bytes[SLOT_STATE], MAX_CHECKPOINTS);
    slots[SLOT_PAGE] = slots_in(bytes - slots[SLOT_STATE] * slot_bytes[SLOT_STATE], slot_bytes[SLOT_PAGE], MAX_PAGES);
}

/* One more than the tokens fill, for the copy of a partly shared page. */
static int pages_for(int tokens)
{
    return DIVIDE_UP(tokens, PAGE_TOKENS) + 1;
}

static bool choose_cache_budget(const struct engine_options *options, size_t available, size_t *budget,
                                struct error *err)
{
    *budget = options->cache_memory == ENGINE_SIZE_AUTO ? available / 4 : options->cache_memory;
    if (*budget > available)
        return failure(err, "--cache-memory asks for %.0f MiB, but only %.0f MiB are free after loading the model",
                       mebibytes(*budget), mebibytes(available));
    return true;
}

/* At least a few if there is room: one conversation has them after its system prompt, and before and after its
 * reply. */
static int checkpoints_in(const struct backend *backend, size_t spare, int share)
{
    return MAX(share, slots_in(spare / 2, backend->slot_bytes[SLOT_STATE], FEW_CHECKPOINTS));
}

/* On the CPU the prefix cache's budget is part of the back end's pools. Returns the most pages that could be used. */
static size_t plan_cpu_cache(const struct backend *backend, size_t budget, bool chosen, size_t spare,
                             struct engine_plan *plan)
{
    int *cached = plan->cache.device_cached, context_pages = pages_for(plan->memory.context);
    split_budget(backend, budget, cached);
    if (!chosen) { /* a conversation's pages are resident once it has run, so caching them costs nothing more */
        cached[SLOT_PAGE] = MAX(cached[SLOT_PAGE], context_pages);
        cached[SLOT_STATE] = checkpoints_in(backend, spare, cached[SLOT_STATE]);
    }
    return (size_t)plan->parallel * context_pages + cached[SLOT_PAGE];
}

/* On a GPU the prefix cache gets whatever running sequences leave of the pools, and the budget is for the host tier. */
static size_t plan_gpu_cache(const struct backend *backend, size_t budget, size_t spare, struct engine_plan *plan)
{
    size_t running = (size_t)plan->parallel * pages_for(plan->memory.context);
    if (!budget)
        return running;
    if (!backend->can.unified) /* where that tier would be the same memory again */
        split_budget(backend, budget, plan->cache.host_slots);
    plan->cache.device_cached[SLOT_PAGE] = MAX_PAGES;
    plan->cache.device_cached[SLOT_STATE] =
        checkpoints_in(backend, spare, slots_in(spare / 4, backend->slot_bytes[SLOT_STATE], MAX_CHECKPOINTS));
    return MAX(2 * running, MIN_USEFUL_GPU_PAGES);
}

/* One for each sequence and draft row. Prompts that want scores get what is left, which is always at least one. */
static int outputs_for(const struct backend *backend, const struct engine_plan *plan)
{
    int scored_rows = backend->can.host_memory ? CPU_SCORED_ROWS : GPU_SCORED_ROWS;
    return plan->parallel + MAX(plan->drafts.max_rows + 1, scored_rows);
}

/* Sizes the pools of pages and states to fit `room`, which excludes scratch memory. */
static bool plan_pools(const struct backend *backend, const struct engine_options *options, size_t room, size_t budget,
                       struct engine_plan *plan, struct error *err)
{
    size_t page_bytes = backend->slot_bytes[SLOT_PAGE], state_bytes = backend->slot_bytes[SLOT_STATE];
    int needed_pages = pages_for(options->context ? options->context : PAGE_TOKENS);
    size_t spare = minus(room, needed_pages * page_bytes);
    if (!options->parallel && state_bytes)
        plan->parallel = MAX(slots_in(spare / 4, state_bytes, plan->parallel), 1);
    spare = minus(spare, plan->parallel * state_bytes);
    size_t useful_pages = backend->can.host_memory
                              ? plan_cpu_cache(backend, budget, options->cache_memory != ENGINE_SIZE_AUTO, spare, plan)
                              : plan_gpu_cache(backend, budget, spare, plan);

    if (options->max_pages)
        useful_pages = MIN(useful_pages, (size_t)options->max_pages);
    if (options->max_checkpoints)
        plan->cache.device_cached[SLOT_STATE] = MIN(plan->cache.device_cached[SLOT_STATE], options->max_checkpoints);

    struct memory_plan *memory = &plan->memory;
    memory->states = state_bytes ? plan->parallel + plan->cache.device_cached[SLOT_STATE] : 0;
    int fitting = slots_in(minus(room, memory->states * state_bytes), page_bytes, MAX_PAGES);
    if (!options->drafts.leaves) /* then the context comes first */
        memory->leaves = MIN(memory->leaves, MAX(fitting - needed_pages, 0));
    memory->pages = (int)MIN(minus(fitting, memory->leaves), useful_pages);
    if (memory->pages < needed_pages)
        return failure(
            err,
            "a context of %d tokens with %d requests at once needs %.0f MiB of %s memory, but only %.0f MiB "
            "are left beside the model; lower --context, --parallel or --cache-memory, or use a smaller model",
            (needed_pages - 1) * PAGE_TOKENS, plan->parallel,
            mebibytes(needed_pages * page_bytes + memory->states * state_bytes),
            backend->can.host_memory ? "main" : "GPU", mebibytes(room));
    memory->context = MIN(memory->context, (memory->pages - 1) * PAGE_TOKENS);
    memory->max_spans = plan->parallel + memory->leaves;
    memory->max_outputs = outputs_for(backend, plan);
    plan->cache.device_slots[SLOT_PAGE] = memory->pages;
    plan->cache.device_slots[SLOT_STATE] = memory->states;
    plan->cache.device_cached[SLOT_PAGE] = MIN(plan->cache.device_cached[SLOT_PAGE], memory->pages);
    memory->pages += memory->leaves;
    return true;
}

/* Half as many tokens as take one state's worth of KV cache, so that checkpoints cost at most twice what the pages
 * do. */
static int checkpoint_interval(const struct backend *backend)
{
    size_t pages = DIVIDE_UP(backend->slot_bytes[SLOT_STATE], backend->slot_bytes[SLOT_PAGE]);
    return pages ? MAX((int)pages * PAGE_TOKENS / 2, MIN_CHECKPOINT_INTERVAL) : 0;
}

/* There are log rows for two steps, since a step replays the last one's while it records its own. */
static bool plan_drafts(const struct model *model, struct draft_options options, size_t free_bytes,
                        struct engine_plan *plan, struct error *err)
{
    const struct backend *backend = model->backend;
    if (options.method == DRAFT_MTP && !model_drafts_stepwise(model))
        return failure_as(err, ERROR_INVALID,
                          "--draft mtp needs a model with a multi-token predictor, and this one has "
                          "none that Roton can run here; choose auto or lookup");
    int rows = MIN(MAX_STEP_DRAFTS, plan->parallel * MAX_DRAFTS);
    if (backend->slot_bytes[SLOT_STATE])
        rows = slots_in(free_bytes / 16, 2 * backend->log_row_bytes, rows);
    if (!rows || (options.method == DRAFT_OFF && !options.other))
        return true;
    plan->drafts = (struct draft_plan){
        .lookup = options.method == DRAFT_AUTO || options.method == DRAFT_LOOKUP,
        .mtp = drafts_want_mtp(options) && model_drafts_stepwise(model),
        .blocks = (options.method == DRAFT_AUTO || options.method == DRAFT_BLOCKS) && model->blocks,
        .other = options.other,
        .depth = options.depth,
        .max_rows = rows,
        .log_rows = backend->slot_bytes[SLOT_STATE] ? 2 * rows : 0,
    };
    plan->memory.log_rows = plan->drafts.log_rows;
    return true;
}

/* Rows cost too much on a CPU for the controller to try leaves there. */
static bool plan_leaves(const struct model *model, struct draft_options options, size_t free_bytes,
                        struct engine_plan *plan, struct error *err)
{
    const struct backend *backend = model->backend;
    bool ranks = plan->drafts.mtp || (options.other && options.other->ranks);
    if (options.leaves && !(options.depth && ranks))
        return failure_as(err, ERROR_INVALID, "--draft-leaves needs --draft-depth, and MTP or a draft model");
    if (options.leaves && !backend->can.leaves)
        return failure_as(err, ERROR_INVALID,
                          "--draft-leaves needs the CPU or CUDA, and no sparse attention or n-grams");
    if (options.depth)
        plan->memory.leaves = options.leaves;
    else if (ranks && backend->can.leaves && !backend->can.host_memory)
        plan->memory.leaves = slots_in(free_bytes / 64, backend->slot_bytes[SLOT_PAGE], MAX_STEP_LEAVES);
    plan->memory.max_spans += plan->memory.leaves;
    plan->memory.log_rows += plan->memory.log_rows ? plan->memory.leaves : 0;
    return true;
}

static int queue_length(const struct engine_options *options, int parallel)
{
    return options->queue ? options->queue : MAX(QUEUED_PER_RUNNING * parallel, MIN_QUEUE);
}

bool plan_engine(const struct model *model, const struct engine_options *options, struct engine_plan *plan,
                 struct error *err)
{
    struct backend *backend = model->backend;
    if (!backend->slot_bytes[SLOT_PAGE])
        return failure(err, "a model is not supported unless some attention layer sees the whole context");
    if (options->context > model->max_context)
        return failure_as(err, ERROR_INVALID, "--context %d is more than this model's %d tokens", options->context,
                          model->max_context);
    *plan = (struct engine_plan){.parallel = options->parallel ? options->parallel : DEFAULT_PARALLEL};
    plan->memory = (struct memory_plan){
        .max_rows = MAX(backend->can.step_rows, 2 * (plan->parallel + MAX_STEP_DRAFTS)),
        .max_spans = plan->parallel,
        .context = options->context ? options->context : model->max_context,
    };
    if (options->vision && options->vision->tower->bidirectional) /* an image is read in one step, beside the decodes */
        plan->memory.max_rows =
            MAX(plan->memory.max_rows, options->vision->tower->max_tokens + plan->parallel + MAX_STEP_DRAFTS);
    plan->cache.disk_bytes = options->cache_memory ? options->cache_disk : 0;
    plan->cache.disk_folder = options->cache_dir;
    plan->checkpoint_interval = checkpoint_interval(backend);

    /* An eighth of main memory is left for other programs, and for the text of requests. */
    size_t io_buffers = plan->cache.disk_bytes ? cache_io_bytes(backend) : 0;
    size_t free_bytes =
        within_share(backend->ops->free_bytes(backend), options->vision ? options->vision->model_room : 0);
    /* A server has a thread for each request that is running or queued. */
    size_t mappable = system_mappable_beside_threads(plan->parallel + queue_length(options, plan->parallel));
    size_t host_bytes = backend->can.host_memory ? free_bytes : system_available_memory();
    host_bytes = MIN(host_bytes, mappable);
    size_t own_bytes = within_share(free_bytes, options->pool_memory);
    if (!plan_drafts(model, options->drafts, own_bytes, plan, err) ||
        !plan_leaves(model, options->drafts, own_bytes, plan, err))
        return false;
    plan->memory.max_outputs = outputs_for(backend, plan);
    size_t log_bytes = plan->memory.log_rows * backend->log_row_bytes;
    size_t scratch = backend->ops->scratch_bytes(backend, &plan->memory) + log_bytes;
    size_t room = backend->can.host_memory ? minus(host_bytes / 8 * 7, scratch + io_buffers)
                                           : minus(free_bytes / 64 * 63, scratch);
    room = within_share(room, minus(options->pool_memory, log_bytes));
    size_t beside_gpu = within_share(minus(host_bytes / 8 * 7, io_buffers), options->host_memory);
    size_t host_room = backend->can.host_memory ? room : beside_gpu, budget;
    if (!choose_cache_budget(options, host_room, &budget, err))
        return false;
    plan->vision = options->vision;
    plan->embedding_bytes = options->vision ? MIN(budget / 8, MAX_EMBEDDING_BYTES) : 0;
    room -= backend->can.host_memory ? plan->embedding_bytes : 0;
    if (!plan_pools(backend, options, room, budget - plan->embedding_bytes, plan, err))
        return false;
    if (options->cache_memory && !plan_can_cache(plan, 1))
        log_warning("nothing will be cached: the cache's memory is too small for this model's %.0f MiB states",
                    mebibytes(backend->slot_bytes[SLOT_STATE]));
    plan->queue = queue_length(options, plan->parallel);
    return true;
}

bool plan_can_cache(const struct engine_plan *plan, int tokens)
{
    const int *cached = plan->cache.device_cached;
    return cached[SLOT_PAGE] >= DIVIDE_UP(tokens, PAGE_TOKENS) && (cached[SLOT_STATE] || !plan->memory.states);
}
