/* Runs steps: a copy of the step's tables, and then the recording for its shape. */
#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/record.h"

enum { MAX_RECORDINGS = 256, LEAST_TABLE_BYTES = 64 << 10 };

void vulkan_forget_recordings(struct vulkan *v)
{
    for (int i = 0; i < v->recording_count; i++) {
        const struct recording *recording = &v->recordings[i];
        v->driver.FreeCommandBuffers(v->driver.device, v->commands.pool, (uint32_t)recording->part_count,
                                     recording->parts);
        free(recording->parts);
    }
    free(v->recordings);
    v->recordings = NULL, v->recording_count = 0;
}

void vulkan_forget_steps(struct vulkan *v)
{
    vulkan_forget_recordings(v);
    memory_release(&v->memory, &v->tables);
    memory_release(&v->memory, &v->written_tables);
    memory_release(&v->memory, &v->results);
}

/* Recordings hold the tables' addresses. */
static bool make_room_for_tables(struct vulkan *v, size_t bytes, struct error *err)
{
    if (bytes <= MIN(v->tables.bytes, v->written_tables.bytes))
        return true;
    vulkan_forget_recordings(v);
    memory_release(&v->memory, &v->tables);
    memory_release(&v->memory, &v->written_tables);
    bytes = MAX(bytes, MIN(2 * bytes, v->memory.allocation_bytes));
    return memory_allocate(&v->memory, &v->tables, bytes, false, "a step's inputs", err) &&
           memory_allocate(&v->memory, &v->written_tables, bytes, true, "a step's inputs", err);
}

/* Which kernels a step takes depends on its rows and its outputs alone, and no op depends on both. */
static void ask_for_kernels(struct vulkan *v, struct program program)
{
    const struct memory_plan *plan = &v->device.plan;
    for (int rows = 1; rows <= rounded_count(plan->max_rows); rows = rounded_count(rows + 1))
        record_program(v, (struct shape){program, rows, MIN(rows, rounded_count(plan->max_outputs)), 1, 0, 1}, NULL);
}

static const struct op *last_op(const struct vulkan *v, struct program program)
{
    return &v->device.graph->ops[program.end - 1];
}

/* Of the rows that a program gives its outputs, or 0 if another device ends it. */
static size_t hidden_bytes(const struct vulkan *v, struct program program)
{
    const struct op *op = last_op(v, program);
    int hidden = op->kind == OP_SAMPLE ? op->second : op->kind == OP_POOL ? op->in : NO_VALUE;
    return (size_t)value_of(v, hidden)->width * sizeof(float);
}

bool vulkan_prepare_steps(struct vulkan *v, struct error *err)
{
    int most_rows = 0;
    for (int value = NO_VALUE + 1; value < v->device.graph->value_count; value++)
        most_rows = MAX(most_rows, rows_at_most(v, value, &v->device.plan));
    if (most_rows + rounded_replays(v->device.plan.log_rows) > MAX_GRID)
        return failure(
            err, "steps of %d rows are too long for the Vulkan back end; lower --context, --parallel or --image-tokens",
            v->device.plan.max_rows);
    size_t widest = 0;
    for (int i = 0; i < v->program_count; i++) {
        ask_for_kernels(v, v->programs[i]);
        widest = MAX(widest, hidden_bytes(v, v->programs[i]));
    }
    size_t result_bytes = hidden_results_offset(v) + (size_t)rounded_count(v->device.plan.max_outputs) * widest;
    return pipelines_compile(&v->pipelines, v->threads, v->options.cache_folder, err) &&
           memory_allocate(&v->memory, &v->results, result_bytes, true, "a step's results", err) &&
           make_room_for_tables(v, MAX((size_t)v->device.plan.max_rows * 256, LEAST_TABLE_BYTES), err);
}

static const struct recording *recording_for(struct vulkan *v, struct shape shape)
{
    if (v->trace)
        vulkan_forget_recordings(v);
    for (int i = 0; i < v->recording_count; i++)
        if (!memcmp(&v->recordings[i].shape, &shape, sizeof shape))
            return &v->recordings[i];
    v->running.step->cold = true;
    if (v->recording_count == MAX_RECORDINGS)
        vulkan_forget_recordings(v);
    v->recordings = xrealloc(v->recordings, (size_t)v->recording_count + 1, sizeof *v->recordings);
    struct recording *recording = &v->recordings[v->recording_count++];
    *recording = (struct recording){.shape = shape};
    record_program(v, shape, recording);
    return recording;
}

void vulkan_encode(struct device *device, struct step *step, struct program program)
{
    vulkan_of(device)->next = (struct encoded){step, program};
}

bool vulkan_submit(struct device *device, struct error *err)
{
    struct vulkan *v = vulkan_of(device);
    const struct step *step = (v->running = v->next).step;
    struct shape shape = shape_of(step, v->running.program);
    commands_flush(&v->commands);
    if (!driver_check(&v->driver, "starting a step", err) ||
        !make_room_for_tables(v, tables_bytes(v, step, shape), err))
        return false;
    const struct recording *recording = recording_for(v, shape);
    VkBufferCopy copy = {.size = tables_write(v, step, shape)};
    if (commands_begin(&v->commands, v->preamble)) {
        v->driver.CmdCopyBuffer(v->preamble, v->written_tables.buffer, v->tables.buffer, 1, &copy);
        driver_note(&v->driver, v->driver.EndCommandBuffer(v->preamble));
    }
    for (int i = 0; i < recording->part_count; i++) {
        VkCommandBuffer buffers[] = {v->preamble, recording->parts[i]};
        commands_submit(&v->commands, buffers + (i > 0), i ? 1 : 2,
                        i + 1 == recording->part_count ? v->step_done : VK_NULL_HANDLE);
    }
    return driver_check(&v->driver, "starting a step", err);
}

static void read_output(struct vulkan *v, int index)
{
    struct step_output *output = &v->running.step->outputs[index];
    const struct op *op = last_op(v, v->running.program);
    size_t bytes = hidden_bytes(v, v->running.program);
    if (output->hidden)
        memcpy(output->hidden, v->results.mapped + hidden_results_offset(v) + (size_t)index * bytes, bytes);
    if (op->kind != OP_SAMPLE)
        return;
    const struct sample_result *result = (const struct sample_result *)v->results.mapped + index;
    output->result = (struct sample_result){.chosen = result->chosen};
    memcpy(output->result.top, result->top, (size_t)output->sample.top_logprobs * sizeof *result->top);
    if (output->logits) {
        struct view logits = logits_of(v, op);
        const float *row = (const float *)(uintptr_t)logits.at + (size_t)index * (size_t)logits.stride;
        commands_download(&v->commands, output->logits, memory_locate(&v->memory, row),
                          (size_t)logits.width * sizeof *row);
    }
}

bool vulkan_await(struct device *device, struct error *err)
{
    struct vulkan *v = vulkan_of(device);
    commands_wait(&v->commands, v->step_done);
    for (int i = 0; !v->driver.fault && hidden_bytes(v, v->running.program) && i < v->running.step->output_count; i++)
        read_output(v, i);
    return driver_check(&v->driver, "running a step", err);
}
