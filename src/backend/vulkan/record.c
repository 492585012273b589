#include "backend/vulkan/record.h"

#include <string.h>

#include "backend/vulkan/trace.h"

const struct vulkan_op *const vulkan_ops[OP_KINDS] = {
    [OP_EMBED] = &vulkan_embed,
    [OP_NORM] = &vulkan_norm,
    [OP_COPY] = &vulkan_copy,
    [OP_ADD] = &vulkan_elements,
    [OP_SCALE] = &vulkan_elements,
    [OP_PRODUCT] = &vulkan_product,
    [OP_ATTEND] = &vulkan_attend,
    [OP_SCAN] = &vulkan_scan,
    [OP_TOKEN_SHIFT] = &vulkan_token_shift,
    [OP_SHORT_CONV] = &vulkan_short_conv,
    [OP_SELECT_KEYS] = &vulkan_select_keys,
    [OP_SPARSE_ATTEND] = &vulkan_attend,
    [OP_NGRAM_GATE] = &vulkan_ngram_gate,
    [OP_MIX_STREAMS] = &vulkan_elements,
    [OP_ADD_TO_STREAMS] = &vulkan_elements,
    [OP_SPAN_CONV] = &vulkan_elements,
    [OP_ROUTE] = &vulkan_route,
    [OP_COMBINE] = &vulkan_elements,
    [OP_SAMPLE] = &vulkan_sample,
    [OP_LAYER_NORM] = &vulkan_layer_norm,
    [OP_POSITIONS] = &vulkan_positions,
    [OP_SPAN_ATTEND] = &vulkan_span_attend,
    [OP_POOL] = &vulkan_pool,
    [OP_PATCHES] = &vulkan_elements,
    [OP_JOIN] = &vulkan_join,
    [OP_CLAMP] = &vulkan_elements,
    [OP_GEGLU] = &vulkan_elements,
};

/* NULL if nothing is to be written. */
static VkCommandBuffer current_part(const struct recorder *r)
{
    return r->recording && !r->v->driver.fault ? r->recording->parts[r->recording->part_count - 1] : NULL;
}

static void begin_part(struct recorder *r)
{
    struct recording *recording = r->recording;
    r->work = 0;
    if (!recording)
        return;
    recording->parts = xrealloc(recording->parts, (size_t)recording->part_count + 1, sizeof(VkCommandBuffer));
    recording->parts[recording->part_count] = commands_new(&r->v->commands);
    commands_begin(&r->v->commands, recording->parts[recording->part_count++]);
}

static void end_part(struct recorder *r)
{
    VkCommandBuffer part = current_part(r);
    if (part)
        driver_note(&r->v->driver, r->v->driver.EndCommandBuffer(part));
}

void record_program(struct vulkan *v, struct shape shape, struct recording *recording)
{
    struct recorder r = {v, shape, tables_at(v, shape), .recording = recording};
    begin_part(&r);
    if (current_part(&r) && v->trace)
        trace_begin(v, current_part(&r));
    const struct op *first = v->device.graph->ops + shape.program.first;
    for (r.op = first; r.op < v->device.graph->ops + shape.program.end; r.op++) {
        if ((r.op == first || !r.op[-1].fused) && rows_now(&r, r.op->out ? r.op->out : r.op->in))
            vulkan_ops[r.op->kind]->record(&r, r.op);
        record_barrier(&r);
    }
    if (current_part(&r))
        commands_barrier(&v->commands, current_part(&r));
    end_part(&r);
}

void record_dispatch(struct recorder *r, const struct kernel *kernel, const void *args, size_t bytes, const int grid[3])
{
    if (!r->recording)
        pipelines_ask(&r->v->pipelines, kernel);
    else if (current_part(r))
        pipelines_dispatch(&r->v->pipelines, current_part(r), kernel, args, bytes, grid);
    r->last_shader = kernel->shader->name;
}

void record_barrier(struct recorder *r)
{
    VkCommandBuffer part = r->last_shader ? current_part(r) : NULL;
    VkPipelineStageFlags stage = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT,
                               VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
    if (part)
        r->v->driver.CmdPipelineBarrier(part, stage, stage, 0, 1, &barrier, 0, NULL, 0, NULL);
    if (part && r->v->trace)
        trace_mark(r->v, part, r->op->name, r->last_shader);
    r->last_shader = NULL;
}

void record_work(struct recorder *r, double work)
{
    if (r->work > 0 && r->work + work > r->v->options.submission_work) {
        end_part(r);
        begin_part(r);
    }
    r->work += work;
}

struct emission emission_of(const struct recorder *r, int value)
{
    const struct held_value *held = &r->v->values[value];
    return (struct emission){{view_of(r->v, value), address_of(r->v, held->codes)}, held->block, rows_now(r, value)};
}

void record_emitting(struct recorder *r, struct kernel kernel, struct target *args, size_t bytes, struct emission out)
{
    *args = out.to;
    kernel.constants[THREADS] = ROW_THREADS;
    kernel.constants[EMITTED_BLOCK] = out.block;
    record_dispatch(r, &kernel, args, bytes, (int[3]){DIVIDE_UP(out.to.floats.width, 4 * ROW_THREADS), out.rows});
}

int rows_now(const struct recorder *r, int value)
{
    const struct graph_value *own = value_of(r->v, value);
    return (own->outputs_only ? r->shape.outputs : r->shape.rows) * MAX(own->fan_out, 1);
}

int rows_at_most(const struct vulkan *v, int value, const struct memory_plan *plan)
{
    const struct graph_value *own = value_of(v, value);
    return rounded_count(own->outputs_only ? plan->max_outputs : plan->max_rows) * MAX(own->fan_out, 1);
}

struct view view_of(const struct vulkan *v, int value)
{
    return (struct view){address_of(v, v->values[value].floats), v->values[value].stride, value_of(v, value)->width};
}

struct view view_of_column(const struct vulkan *v, int value, struct column column, int width)
{
    return view_from(view_of(v, value), v->values[value].parts[column.part] + column.first, width);
}

struct view carve_view(struct carver *carver, int rows, int width)
{
    int stride = ROUND_UP(width, PANEL);
    return (struct view){carve_address(carver, (size_t)rows * (size_t)stride, sizeof(float)), stride, width};
}

struct carver workspace_carver(const struct vulkan *v, const struct op *op)
{
    return (struct carver){.base = (void *)(uintptr_t)address_of(v, op->workspace)};
}

void kernel_set_table(struct kernel *kernel, enum code_table table)
{
    kernel->constants[HAS_TABLE] = table != NO_TABLE;
    memcpy(kernel->constants + CODE_TABLE_0, code_tables[table], sizeof code_tables[0]);
}

void kernel_set_layout(struct kernel *kernel, enum layout_id layout, const struct compact *form)
{
    struct layout coding = layouts[layout];
    int32_t *constants = kernel->constants;
    constants[CODE_BITS] = coding.bits;
    constants[IS_BF16] = layout == LAYOUT_BF16;
    if (!coding.block) {
        constants[FP8_FORM] = form ? 1 + (int)(form - fp8_compacts) : 0;
        return;
    }
    constants[CODE_BLOCK] = coding.block;
    constants[CODE_GROUP] = coding.group;
    constants[CODE_ZERO] = coding.zero;
    constants[HAS_MIN] = coding.has_min;
    constants[SUB_BITS] = coding.sub_bits;
    constants[SUBS_OFFSET] = sub_scales_offset(coding);
    constants[CODES_OFFSET] = codes_offset(coding);
    constants[BLOCK_BYTES] = stored_block_bytes(form, coding);
    kernel_set_table(kernel, coding.table);
    if (!form)
        return;
    constants[FORM_SIZE_BITS] = form->size_bits;
    constants[FORM_OFFSET] = form->offset;
    constants[FORM_INDEX_BITS] = form->index_bits;
    constants[FORM_POINT_COLUMNS] = form->point_columns;
    constants[FORM_SIGNS] = form->signs;
    constants[FORM_RUN_SUBS] = form->run_subs;
}

void kernel_turn_heads(struct kernel *kernel, const struct rope *rope, bool turns_halves)
{
    int32_t *constants = kernel->constants;
    constants[THREADS] = ROUND_UP(constants[KEY_SIZE] / 4, 64);
    constants[ROPE_PAIRS] = rope->pairs;
    constants[ROPE_FIRST] = rope->first;
    constants[ROPE_RUN] = rope->adjacent || !rope->pairs ? 1 : turns_halves ? rope->pairs / 2 : rope->pairs;
    constants[ROPE_STREAM_COUNT] = MIN(rope->streams, ROPE_STREAMS);
}

void kernel_use_matrices(struct kernel *kernel, const struct adapter *adapter, int rows)
{
    int32_t *constants = kernel->constants;
    int lanes = (int)adapter->matrices.subgroup_size;
    kernel->shader = rows < MATRIX_ROWS ? &shader_product_matrix_few : &shader_product_matrix;
    constants[THREAD_ROWS] = rows;
    constants[UNROLL] = is_software(adapter) ? 1 : 256 / STAGED_CHUNK;
    constants[SUBGROUP_ROWS] = MIN(rows, 2 * lanes); /* so that a lane's totals and sums are at most 128 registers */
    constants[THREADS] = rows / constants[SUBGROUP_ROWS] * STAGED_SLOTS * lanes;
    constants[MATRIX_M] = adapter->matrices.m;
    constants[MATRIX_N] = rows < adapter->matrices.most_n ? adapter->matrices.least_n : adapter->matrices.most_n;
    constants[MATRIX_K] = adapter->matrices.k;
}
