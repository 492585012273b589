#include "weights/encoding.h"

#include <stdlib.h>

#include "backend/compact.h"
#include "base/alloc.h"
#include "weights/integer_codes.h"
#include "weights/scaled_codes.h"

enum { RUN = 32 };

/* The tensors of one module, and what they should amount to. */
struct module {
    const struct tensor_list *tensors;
    const struct tensor *codes;
    struct extent extent;
    struct stored_weights *weights;
};

static bool has_type(const struct tensor *tensor, const char *name)
{
    return tensor && !strcmp(tensor->type->name, name);
}

static bool is_float(const struct tensor *tensor)
{
    return tensor && tensor->type->unpack && !tensor->type->row_scales && !layouts[tensor->type->layout].block;
}

static int64_t last_length(const struct tensor *tensor)
{
    return tensor->dimensions ? tensor->shape[tensor->dimensions - 1] : 1;
}

static bool has_shape(const struct tensor *tensor, int64_t count, int64_t rows, int64_t columns)
{
    const int64_t wanted[] = {count, rows, columns};
    int axis = 0;
    for (size_t i = 0; i <= COUNT_OF(wanted); i++) {
        while (axis < tensor->dimensions && tensor->shape[axis] == 1)
            axis++;
        if (i < COUNT_OF(wanted) && wanted[i] != 1 &&
            (axis == tensor->dimensions || tensor->shape[axis++] != wanted[i]))
            return false;
    }
    return axis == tensor->dimensions;
}

/* X.`ending` for codes named X.weight, X.weight_packed or X.qweight; or NULL. */
static const struct tensor *beside(const struct module *module, const char *ending)
{
    const char *name = module->codes->name, *dot = strrchr(name, '.');
    if (!dot || (strncmp(dot, ".weight", strlen(".weight")) != 0 && strcmp(dot, ".qweight") != 0))
        return NULL;
    char *full = xformat("%.*s.%s", (int)(dot - name), name, ending);
    const struct tensor *tensor = tensor_list_find(module->tensors, full);
    free(full);
    return tensor;
}

/* Each is false unless the tensor has the shape: a row of `length` for every `sharing` rows of weights, or one value.
 */
static bool add_rows(const struct module *module, enum part_role role, const struct tensor *tensor, int sharing,
                     int64_t length)
{
    int count = module->extent.count, rows = DIVIDE_UP(module->extent.rows, sharing);
    module->weights->parts[role] = (struct stored_part){tensor, tensor->size / (size_t)count / (size_t)rows, sharing};
    return has_shape(tensor, count, rows, length) && (count == 1 || module->extent.rows % sharing == 0);
}

static bool add_scalar(const struct module *module, enum part_role role, const struct tensor *tensor)
{
    module->weights->parts[role] =
        (struct stored_part){tensor, tensor->size, module->extent.count * module->extent.rows};
    return is_float(tensor) && has_shape(tensor, 1, 1, 1);
}

/* Rows of `bits` wide codes, with a scale for each `group` of them. */
static bool add_grouped(const struct module *module, int bits, int group, const struct tensor *scales)
{
    int columns = module->extent.columns, unit_bits = 8 * module->codes->type->block_bytes;
    module->weights->bits = bits;
    module->weights->group = group;
    return columns % RUN == 0 && columns % group == 0 &&
           add_rows(module, PART_CODES, module->codes, 1, (int64_t)columns * bits / unit_bits) &&
           add_rows(module, PART_SCALES, scales, 1, columns / group);
}

static bool choose(const struct module *module, enum layout_id layout,
                   void (*unpack)(const struct stored_weights *, int, struct matrix_row *))
{
    module->weights->layout = layout;
    module->weights->unpack = unpack;
    return true;
}

/* The columns that share a scale, when a row has so many scales. */
static int group_of(const struct module *module, int64_t groups)
{
    return groups >= 1 && groups <= module->extent.columns ? module->extent.columns / (int)groups : 1;
}

/* For weight = scale * code - min. Without `mins`, the middle code is 0. */
static bool choose_affine(const struct module *module, const struct tensor *scales, bool mins,
                          void (*unpack)(const struct stored_weights *, int, struct matrix_row *))
{
    int bits = module->weights->bits, group = module->weights->group;
    enum layout_id layout = bits > 5     ? LAYOUT_8_MIN_32
                            : bits == 5  ? LAYOUT_5_MIN_32
                            : group % 64 ? LAYOUT_4_MIN_32
                                         : LAYOUT_4_MIN_64;
    if (!mins && (bits == 4 || bits == 8))
        layout = bits == 4 ? LAYOUT_4_ZERO_32 : LAYOUT_8_ZERO_32;
    module->weights->compact = bits == 2 ? &compacts[COMPACT_2] : bits == 3 ? &compacts[COMPACT_3] : NULL;
    return is_float(scales) && group % RUN == 0 && choose(module, layout, unpack);
}

/* The widths follow from the shapes, so config.json's overrides by module are not needed. */
static bool identify_mlx(const struct module *module, const struct tensor *scales)
{
    int64_t columns = module->extent.columns;
    if (!has_type(module->codes, "U32") || !module->codes->size || last_length(module->codes) > columns / 4)
        return false;
    int bits = (int)(last_length(module->codes) * 32 / columns), group = group_of(module, last_length(scales));
    if (!bits || !add_grouped(module, bits, group, scales))
        return false;
    if (has_type(scales, "U8")) {
        module->weights->row_scales = bits == 4 && group == 32;
        module->weights->compact = bits == 8 ? &fp8_compacts[FP8_MX] : NULL;
        return (bits == 4 && group == 32 && choose(module, LAYOUT_4_FP4_32, unpack_mlx_mxfp4)) ||
               (bits == 4 && group == 16 && choose(module, LAYOUT_4_FP4_16, unpack_mlx_nvfp4)) ||
               (bits == 8 && group == 32 && choose(module, LAYOUT_BF16, unpack_mlx_mxfp8));
    }
    const struct tensor *biases = beside(module, "biases");
    return is_float(biases) && add_rows(module, PART_EXTRA, biases, 1, columns / group) &&
           choose_affine(module, scales, true, unpack_mlx_affine);
}

/* A tensor of [outer, inner], whose bytes are shared out among the rows of weights only to be hashed and released. */
static bool add_whole(const struct module *module, enum part_role role, const struct tensor *tensor, int sharing,
                      int64_t outer, int64_t inner)
{
    size_t shares = (size_t)DIVIDE_UP(module->extent.rows, sharing);
    module->weights->parts[role] = (struct stored_part){tensor, tensor->size / shares, sharing};
    return tensor->size % shares == 0 && module->extent.count == 1 && tensor->dimensions == 2 &&
           tensor->shape[0] == outer && tensor->shape[1] == inner;
}

/* Zeros are packed along the rows. */
static bool add_zeros(const struct module *module, const struct tensor *zeros, bool by_group)
{
    int bits = module->weights->bits, groups = module->extent.columns / module->weights->group;
    int64_t words = DIVIDE_UP((int64_t)module->extent.rows * bits, 32);
    return !zeros || (has_type(zeros, "I32") &&
                      add_whole(module, PART_EXTRA, zeros, 8, by_group ? groups : words, by_group ? words : groups));
}

/* compressed-tensors: integers that are packed into words, or signed bytes. */
static bool identify_integers(const struct module *module, const struct tensor *scales)
{
    bool packed = has_type(module->codes, "I32");
    const struct tensor *zeros = packed ? beside(module, "weight_zero_point") : NULL;
    int64_t columns = module->extent.columns, length = last_length(module->codes);
    int bits = !packed ? 8 : length <= columns / 4 ? (int)(length * 32 / columns) : 0;
    return bits && add_grouped(module, bits, group_of(module, last_length(scales)), scales) &&
           add_zeros(module, zeros, false) &&
           choose_affine(module, scales, zeros, packed ? unpack_packed_integers : unpack_signed_bytes);
}

/* GPTQ packs its codes along the columns, and AWQ along the rows. Both store them column by column. */
static bool identify_qweight(const struct module *module, const struct tensor *scales)
{
    const struct tensor *codes = module->codes, *zeros = beside(module, "qzeros");
    int64_t rows = module->extent.rows, columns = module->extent.columns;
    bool gptq = last_length(codes) == rows;
    if (codes->dimensions != 2 || scales->dimensions != 2 || !zeros || columns % RUN ||
        (gptq ? codes->shape[0] > columns / 4 : rows % 8))
        return false;
    int bits = module->weights->bits = gptq ? (int)(codes->shape[0] * 32 / columns) : 4;
    int group = module->weights->group = group_of(module, scales->shape[0]);
    return bits && columns % group == 0 &&
           add_whole(module, PART_CODES, codes, gptq ? 1 : 8, gptq ? columns * bits / 32 : columns,
                     gptq ? rows : rows / 8) &&
           add_whole(module, PART_SCALES, scales, 1, columns / group, rows) && add_zeros(module, zeros, true) &&
           choose_affine(module, scales, true, gptq ? unpack_gptq : unpack_awq);
}

/* With "activation order", a tensor gives each column's group. Kernels need groups of neighbouring columns. */
static bool check_column_order(const struct module *module, struct error *err)
{
    const struct tensor *order = beside(module, "g_idx");
    order = order ? order : beside(module, "weight_g_idx");
    if (!order || !module->weights->group)
        return true;
    bool in_order = has_type(order, "I32") && has_shape(order, 1, 1, module->extent.columns);
    for (int i = 0; in_order && i < module->extent.columns; i++)
        in_order = !memcmp(order->data + 4 * (size_t)i, &(int32_t){i / module->weights->group}, 4);
    return in_order || failure(err,
                               "tensor %s scatters each group's columns (desc_act or actorder), which Roton cannot "
                               "run; use this model's AWQ folder or its Q4_K_M GGUF file",
                               order->name);
}

static bool identify_nvfp4(const struct module *module, const struct tensor *scales)
{
    const struct tensor *factor = beside(module, "weight_scale_2"), *divisor = beside(module, "weight_global_scale");
    return has_type(scales, "F8_E4M3") && (factor || divisor) && add_grouped(module, 4, 16, scales) &&
           add_scalar(module, PART_EXTRA, factor ? factor : divisor) &&
           choose(module, LAYOUT_4_FP4_16, factor ? unpack_nvfp4_multiplied : unpack_nvfp4_divided);
}

/* There is a scale for the tensor, for each row, or for each square block. */
static bool identify_fp8(const struct module *module, const struct tensor *scales)
{
    int columns = module->extent.columns;
    bool by_rows = add_scalar(module, PART_SCALES, scales) || add_rows(module, PART_SCALES, scales, 1, 1);
    module->weights->group = by_rows ? columns : FP8_BLOCK;
    module->weights->compact = &fp8_compacts[module->weights->group >= columns ? FP8_PLAIN : FP8_BLOCKS];
    return is_float(scales) && add_rows(module, PART_CODES, module->codes, 1, columns) &&
           (by_rows || add_rows(module, PART_SCALES, scales, FP8_BLOCK, DIVIDE_UP(columns, FP8_BLOCK))) &&
           choose(module, LAYOUT_F16, unpack_fp8);
}

static void unpack_by_type(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    out->row_scale = 1;
    weights->parts[PART_CODES].tensor->type->unpack(stored_row(weights, PART_CODES, row), weights->columns, out);
    if (weights->parts[PART_SCALES].tensor)
        out->row_scale *= stored_float(weights, PART_SCALES, stored_row(weights, PART_SCALES, row), 0);
}

/* GGUF's NVFP4 and FP8 tensors may have a scale beside them: one, or one for each expert. */
static bool identify_alone(const struct module *module)
{
    const struct tensor_type *type = module->codes->type;
    const struct tensor *scale =
        has_type(module->codes, "NVFP4") || has_type(module->codes, "F8_E4M3") ? beside(module, "scale") : NULL;
    module->weights->row_scales = type->row_scales;
    module->weights->compact = type->compact;
    return add_rows(module, PART_CODES, module->codes, 1, module->extent.columns) &&
           (!scale || (is_float(scale) && (add_scalar(module, PART_SCALES, scale) ||
                                           add_rows(module, PART_SCALES, scale, module->extent.rows, 1)))) &&
           choose(module, module->codes->type->layout, unpack_by_type);
}

/* gpt-oss keeps MXFP4 as X_blocks, in which each block has an axis of its own, and X_scales. */
static bool identify_blocks(const struct module *module)
{
    const struct tensor *codes = module->codes;
    char *name = xformat("%.*sscales", (int)(strlen(codes->name) - strlen("blocks")), codes->name);
    const struct tensor *scales = tensor_list_find(module->tensors, name);
    free(name);
    module->weights->bits = 4;
    module->weights->group = RUN;
    add_rows(module, PART_CODES, codes, 1, module->extent.columns / 2);
    return has_type(codes, "U8") && has_type(scales, "U8") && module->extent.columns % RUN == 0 &&
           add_rows(module, PART_SCALES, scales, 1, module->extent.columns / RUN) && last_length(codes) == RUN / 2 &&
           codes->size == scales->size * RUN / 2 && choose(module, LAYOUT_4_FP4_32, unpack_mlx_mxfp4);
}

static bool fail_on_shape(const struct module *module, bool scaled, struct error *err)
{
    struct buffer shape = {0}, wanted = {0};
    for (int i = 0; i < module->codes->dimensions; i++)
        buffer_printf(&shape, "%s%lld", i ? ", " : "", (long long)module->codes->shape[i]);
    if (module->extent.count > 1)
        buffer_printf(&wanted, "%d by ", module->extent.count);
    buffer_printf(&wanted, "%d by %d", module->extent.rows, module->extent.columns);
    error_set(err, ERROR_FAILED, "tensor %s has the shape [%s], but the settings call for %s%s", module->codes->name,
              buffer_str(&shape).data, wanted.data,
              scaled ? "; or else its scales are of a kind that Roton cannot run" : "");
    buffer_free(&shape);
    buffer_free(&wanted);
    return false;
}

bool stored_weights_identify(struct stored_weights *weights, const struct tensor_list *tensors,
                             const struct tensor *tensor, struct extent extent, struct error *err)
{
    *weights = (struct stored_weights){.columns = extent.columns, .row_scales = true};
    struct module module = {tensors, tensor, extent, weights};
    if (str_ends_with(str_from(tensor->name), STR("_blocks")))
        return identify_blocks(&module) || fail_on_shape(&module, true, err);
    if (tensor->type->unpack)
        return identify_alone(&module) || fail_on_shape(&module, false, err);

    const struct tensor *own_scales = beside(&module, "scales"), *scales = beside(&module, "weight_scale");
    scales = scales ? scales : beside(&module, "weight_scale_inv"); /* which multiplies too, whatever its name says */
    bool fits;
    if (own_scales)
        fits = has_type(tensor, "I32") ? identify_qweight(&module, own_scales) : identify_mlx(&module, own_scales);
    else if (scales && (has_type(tensor, "I32") || has_type(tensor, "I8")))
        fits = identify_integers(&module, scales);
    else if (scales && has_type(tensor, "U8"))
        fits = identify_nvfp4(&module, scales);
    else if (scales && has_type(tensor, "F8_E4M3"))
        fits = identify_fp8(&module, scales);
    else
        return failure(err,
                       "tensor %s is stored as %s, which Roton cannot run; use this model's Q4_K_M, Q5_K_M, Q6_K "
                       "or Q8_0 GGUF file, or its BF16 folder with --quantize",
                       tensor->name, tensor->type->name);
    return fits ? check_column_order(&module, err) : fail_on_shape(&module, true, err);
}

static void unpack_transposed(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    size_t rows = (size_t)weights->transposed_rows, size = (size_t)layouts[weights->layout].bits / 8;
    const uint8_t *from = stored_row(weights, PART_CODES, row - row % (int)rows) + (size_t)row % rows * size;
    for (size_t i = 0; i < (size_t)weights->columns; i++)
        memcpy(out->codes + i * size, from + i * rows * size, size);
    out->row_scale = 1;
}

bool stored_weights_identify_transposed(struct stored_weights *weights, const struct tensor *tensor,
                                        struct extent extent, struct error *err)
{
    *weights = (struct stored_weights){.columns = extent.columns, .transposed_rows = extent.rows};
    struct module module = {NULL, tensor, {extent.count, extent.columns, extent.rows}, weights};
    if (!is_float(tensor))
        return failure(err, "tensor %s is stored as %s, but must hold floats", tensor->name, tensor->type->name);
    if (!has_shape(tensor, extent.count, extent.columns, extent.rows))
        return fail_on_shape(&module, false, err);
    /* Its "rows" are only equal shares of the bytes, which is enough to hash and release them. */
    weights->parts[PART_CODES] =
        (struct stored_part){tensor, tensor->size / (size_t)extent.count / (size_t)extent.rows, 1};
    return choose(&module, tensor->type->layout, unpack_transposed);
}
