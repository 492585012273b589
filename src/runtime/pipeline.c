/* Keeps several cards busy with one long step. It is cut into parts, and while one card runs its layers for a part, the
 * card before it has the next. No bit depends on where a step is cut. */
#include <stdlib.h>

#include "runtime/internal.h"

/* Each part reads all weights again, and each expert meets only a few of its rows. */
enum { PART_ROWS = 512, PART_ROWS_WITH_EXPERTS = 1024 };

/* A card's stretch of the program, and the part that it has. */
struct stage {
    struct member *member;
    struct program stretch;
    int first_row, first_output;
    struct step part; /* no rows while it is idle */
};

static bool touches(const struct graph *graph, struct program stretch, int value)
{
    for (const struct op *op = graph->ops + stretch.first; op < graph->ops + stretch.end; op++)
        if (op->in == value || op->second == value || op->residual == value || op->out == value ||
            op->activated == value)
            return true;
    return false;
}

/* A card has one set of buffers, so what a stage reads must come from the one just before it. */
static bool is_stage(const struct graph *graph, struct program before, struct program stretch)
{
    for (const struct op *op = graph->ops + stretch.first; op < graph->ops + stretch.end; op++) {
        if (op->kind == OP_SPAN_ATTEND || (op->weights && op->weights->offloaded) || op->device == host_device(graph))
            return false;
        for (size_t i = 0; i < COUNT_OF(op->inputs); i++)
            if (op->inputs[i] && touches(graph, (struct program){0, before.first}, op->inputs[i]) &&
                !touches(graph, before, op->inputs[i]))
                return false;
    }
    return true;
}

int pipeline_part_rows(const struct graph *graph)
{
    struct program program = graph->programs[PROGRAM_STEP], before = {program.first, program.first};
    int stages = 0;
    for (; before.end < program.end; stages++) {
        struct program stretch = runtime_stretch(graph, program, before.end);
        if (!is_stage(graph, before, stretch))
            return 0;
        before = stretch;
    }
    int rows = PART_ROWS;
    for (int i = 0; i < graph->weights_count; i++)
        rows = graph->weights[i]->experts ? PART_ROWS_WITH_EXPERTS : rows;
    return graph->other_cards && stages == graph->other_cards + 1 ? rows : 0;
}

/* The first row from `wanted` on at which a part may start. Within a span, its state must have somewhere to wait. */
static int next_cut(const struct runtime *runtime, int wanted)
{
    const struct step *step = runtime->step;
    for (int i = 0, first = 0; i < step->span_count; first += step->spans[i++].row_count) {
        const struct step_span *span = &step->spans[i];
        if (wanted >= first + span->row_count)
            continue;
        bool keeps_state = span->state_out != NO_STATE || !runtime->backend.slot_bytes[SLOT_STATE];
        bool may_cut = wanted == first || (keeps_state && step->rows[wanted].role != ROW_DRAFT);
        return may_cut ? wanted : first + span->row_count;
    }
    return step->row_count;
}

/* The span's rows from `first` to `end`, counted within it. */
static struct step_span piece_of(struct step_span span, int first, int end)
{
    if (end < span.row_count)
        span.record_count = 0;
    if (first)
        span.state_in = span.state_out, span.replay_count = 0, span.hidden = NULL;
    if (span.rope_positions)
        span.rope_positions += first * ROPE_STREAMS;
    span.position += first, span.row_count = end - first;
    return span;
}

static void take_part(struct stage *stage, const struct step *step, int first, int end)
{
    struct step *part = &stage->part;
    *part = (struct step){step->rows + first, part->spans, part->outputs, .row_count = end - first};
    stage->first_row = first, stage->first_output = 0;
    for (int i = 0, row = 0; i < step->span_count && row < end; row += step->spans[i++].row_count)
        if (row + step->spans[i].row_count > first)
            part->spans[part->span_count++] =
                piece_of(step->spans[i], MAX(first - row, 0), MIN(end - row, step->spans[i].row_count));
    for (int i = 0; i < step->output_count && step->outputs[i].row < end; i++) {
        if (step->outputs[i].row < first) {
            stage->first_output++;
            continue;
        }
        part->outputs[part->output_count] = step->outputs[i];
        part->outputs[part->output_count++].row -= first;
    }
}

static bool start_part(struct runtime *runtime, struct stage *stage, int first, int end, struct error *err)
{
    struct device *device = stage->member->device;
    if (runtime->has_windows[PROGRAM_STEP])
        windows_map(&stage->member->windows, runtime->step);
    take_part(stage, runtime->step, first, end);
    device->ops->encode(device, &stage->part, stage->stretch);
    return device->ops->submit(device, err);
}

/* Each stage takes the part of the one before it, and the first a new one. Returns where that ends. */
static int advance(struct runtime *runtime, struct stage *stages, int count, int row, bool *ok, struct error *err)
{
    int rows = runtime->step->row_count, parts = DIVIDE_UP(rows, runtime->part_rows);
    int end = next_cut(runtime, row + DIVIDE_UP(rows, parts));
    for (struct stage *stage = stages + count - 1; stage >= stages; stage--) {
        int first = stage == stages ? row : stage[-1].first_row;
        int own_rows = stage == stages ? end - row : stage[-1].part.row_count;
        stage->part.row_count = 0;
        if (!own_rows || !*ok)
            continue;
        for (int value = 0; stage > stages && value < runtime->graph.value_count; value++)
            runtime->holders[value] = stage[-1].member->device->index;
        runtime_carry_inputs(runtime, stage->stretch, own_rows);
        *ok = start_part(runtime, stage, first, first + own_rows, err);
    }
    return end;
}

bool pipeline_run(struct runtime *runtime, struct error *err)
{
    struct step *step = runtime->step;
    struct program program = runtime->graph.programs[PROGRAM_STEP];
    struct stage stages[MAX_CARDS] = {0};
    int count = runtime->graph.other_cards + 1;
    for (int i = 0; i < count; i++) {
        stages[i].stretch = runtime_stretch(&runtime->graph, program, i ? stages[i - 1].stretch.end : program.first);
        stages[i].member = &runtime->members[runtime->graph.ops[stages[i].stretch.first].device];
        stages[i].part.spans = xcalloc((size_t)step->span_count, sizeof *step->spans);
        stages[i].part.outputs = xcalloc((size_t)step->output_count + 1, sizeof *step->outputs);
    }
    const struct stage *last = &stages[count - 1];
    bool ok = true;
    for (int row = 0; ok && last->first_row + last->part.row_count < step->row_count;) {
        row = advance(runtime, stages, count, row, &ok, err);
        for (const struct stage *stage = stages; stage <= last; stage++)
            if (stage->part.row_count)
                ok &= stage->member->device->ops->await(stage->member->device, ok ? err : &(struct error){0});
        for (int i = 0; last->part.row_count && i < last->part.output_count; i++)
            step->outputs[last->first_output + i].result = last->part.outputs[i].result;
    }
    for (int i = 0; i < count; i++) {
        free(stages[i].part.spans);
        free(stages[i].part.outputs);
    }
    return ok;
}
