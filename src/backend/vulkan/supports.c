/* The limits of the kernels. docs/vulkan.md lists them. */
#include "backend/vulkan/record.h"

enum { MAX_HEAD_SIZE = 768, MAX_VOCABULARY = 1 << 20, CONV_TAPS = 4 };

/* Each of these returns what the kernels need and the op lacks, or NULL. */

static const char *lack_in_weights(const struct vulkan *v, const struct op *op)
{
    const struct weights *weights = op->weights;
    if (weights->paging_bytes)
        return "room for all experts, on the GPU or in main memory";
    for (const struct matrix_source *m = weights->matrices; m < weights->matrices + weights->count; m++) {
        int unit = layouts[m->layout].block ? MAX(layouts[m->layout].block, RUN) : 4;
        if (compact_bytes(m) > v->memory.allocation_bytes)
            return "each matrix to fit in one of this GPU's allocations";
        if (weights->heads && (m->columns % unit || op->product.carried % unit))
            return "heads of whole blocks";
    }
    return op->kind == OP_SAMPLE && op->sample.vocabulary > MAX_VOCABULARY ? "at most 1,048,576 tokens" : NULL;
}

static const char *lack_in_heads(int size)
{
    return size % 8 || size > MAX_HEAD_SIZE ? "heads of a multiple of 8, up to 768" : NULL;
}

static const char *lack_in_attention(const struct op *op)
{
    if (op->pool->device != op->device)
        return "shared keys to be on the same device as the layer that made them";
    if (lack_in_heads(op->pool->head_size))
        return lack_in_heads(op->pool->head_size);
    return op->attend.query_norm.values && op->attend.query_norm.count != op->pool->head_size ? "whole queries normed"
                                                                                              : NULL;
}

static const char *lack_in_scan(const struct scan_op *scan)
{
    int normed = scan->rule == SCAN_MAMBA2 ? scan->heads / scan->key_heads * scan->value_size : scan->value_size;
    if (scan->key_size % 64 || scan->key_size > ROW_THREADS || scan->value_size % 8 || normed % RUN)
        return "a state 64, 128, 192 or 256 deep, heads of a multiple of 8, and norms over a multiple of 32";
    return scan->taps != CONV_TAPS ? "4 convolution taps" : NULL;
}

/* Rows move four floats at a time. Only a product's result, and a copy of a whole row, may run on into the padding. */
static bool has_ragged_rows(const struct vulkan *v, const struct op *op)
{
    if (op->kind == OP_SELECT_KEYS ||
        (op->kind == OP_COPY && value_of(v, op->in)->width == value_of(v, op->out)->width))
        return false;
    int written = op->kind == OP_PRODUCT ? op->activated : op->out;
    bool reads_whole = op->kind == OP_PRODUCT || op->kind == OP_SAMPLE || op->kind == OP_COPY ||
                       op->kind == OP_ADD_TO_STREAMS || op->kind == OP_JOIN;
    return value_of(v, written)->width % 4 || (reads_whole && value_of(v, op->in)->width % 4);
}

static int group_of(const struct op *op)
{
    return op->kind == OP_SPAN_CONV    ? op->span_conv.group
           : op->kind == OP_NORM       ? op->norm.group
           : op->kind == OP_NGRAM_GATE ? op->ngram_gate.size
                                       : 0;
}

static const char *lack_in(const struct vulkan *v, const struct op *op)
{
    if (has_ragged_rows(v, op) || group_of(op) % 4)
        return "widths that are multiples of 4";
    switch (op->kind) {
    case OP_EMBED:
    case OP_PRODUCT:
    case OP_SAMPLE:
        return lack_in_weights(v, op);
    case OP_ATTEND:
    case OP_SPARSE_ATTEND:
        return lack_in_attention(op);
    case OP_SELECT_KEYS:
        return op->select_keys.heads * op->pool->head_size > MAX_INDEXER_WIDTH ? "an indexer at most 4,096 wide"
                                                                               : lack_in_heads(op->pool->head_size);
    case OP_SPAN_ATTEND:
        return lack_in_heads(op->span_attend.head_size);
    case OP_SCAN:
        return lack_in_scan(&op->scan);
    case OP_SHORT_CONV:
        return (op->short_conv.taps - 1) * op->short_conv.dilation > MAX_HISTORY ? "taps at most 12 rows back" : NULL;
    case OP_ROUTE:
        return value_of(v, op->out)->experts > MAX_EXPERTS || value_of(v, op->out)->fan_out > MAX_CHOSEN_EXPERTS
                   ? "at most 15 experts chosen among 1,024"
                   : NULL;
    default:
        return NULL;
    }
}

bool vulkan_supports(const struct device *device, const struct op *op, struct error *why)
{
    if (!vulkan_ops[op->kind])
        return failure(why, "the Vulkan back end has no kernel for the op '%s'", op->name);
    const char *lack = lack_in((const struct vulkan *)device, op);
    return !lack || failure(why, "for the op '%s', the Vulkan back end needs %s", op->name, lack);
}
