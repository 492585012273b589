#include "model/reader.h"

#include <assert.h>
#include <fnmatch.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "weights/quantize.h"

void reader_fail(struct reader *reader, const char *format, ...)
{
    if (reader->failed)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(reader->err->message, sizeof reader->err->message, format, args);
    va_end(args);
    reader->err->kind = ERROR_FAILED;
    reader->failed = true;
}

struct str spellings_of(const struct reader *reader, struct name name)
{
    const char *spellings = reading_gguf(reader) ? name.gguf : name.folder;
    return str_from(spellings ? spellings : "");
}

bool next_spelling(struct str *spellings, struct str *spelling)
{
    const char *bar = memchr(spellings->data, '|', spellings->length);
    *spelling = str_slice(*spellings, 0, bar ? (size_t)(bar - spellings->data) : spellings->length);
    *spellings = str_slice(*spellings, spelling->length + (bar != NULL), spellings->length);
    return spelling->length > 0;
}

bool is_spelled(struct str text, struct str spellings)
{
    for (struct str spelling; next_spelling(&spellings, &spelling);)
        if (str_equal(text, spelling))
            return true;
    return false;
}

void enter_block(struct reader *reader, int block)
{
    reader->block = block;
    snprintf(reader->scope, sizeof reader->scope, "%s%s.%d.", reader->root, reading_gguf(reader) ? "blk" : "layers",
             block);
}

void leave_blocks(struct reader *reader)
{
    snprintf(reader->scope, sizeof reader->scope, "%s", reader->root);
}

static struct described_layer *current_layer(const struct reader *reader)
{
    return reader->description->layers[reader->description->layer_count - 1];
}

struct described_layer *begin_layer(struct reader *reader, enum layer_kind kind)
{
    struct description *description = reader->description;
    struct described_layer *layer = xcalloc(1, sizeof *layer);
    layer->spec = (struct layer_spec){.kind = kind, .hidden = description->hidden};
    description->layers = xrealloc(description->layers, (size_t)description->layer_count + 1, sizeof layer);
    description->layers[description->layer_count++] = layer;
    return layer;
}

/* The caller frees it. */
static char *full_name(const struct reader *reader, struct str spelling)
{
    if (str_starts_with(spelling, STR("/")))
        return xformat("%.*s", STR_ARGS(str_slice(spelling, 1, spelling.length)));
    return xformat("%s%.*s", reader->scope, STR_ARGS(spelling));
}

const struct tensor *find_tensor(const struct reader *reader, struct name name)
{
    const struct tensor *tensor = NULL;
    struct str spellings = spellings_of(reader, name);
    for (struct str spelling; !tensor && next_spelling(&spellings, &spelling);) {
        char *full = full_name(reader, spelling);
        tensor = tensor_list_find(&reader->checkpoint->tensors, full);
        free(full);
    }
    return tensor;
}

void skip_tensors(struct reader *reader, struct name patterns)
{
    const struct tensor_list *tensors = &reader->checkpoint->tensors;
    struct str spellings = spellings_of(reader, patterns);
    for (struct str spelling; next_spelling(&spellings, &spelling);) {
        char *pattern = full_name(reader, spelling);
        for (size_t i = 0; i < tensors->count; i++)
            reader->taken[i] |= !fnmatch(pattern, tensors->items[i].name, 0);
        free(pattern);
    }
}

static bool has_shape(const struct tensor *tensor, int64_t rows, int64_t columns)
{
    const int64_t wanted[] = {rows, columns};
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

static void fail_on_shape(struct reader *reader, const struct tensor *tensor, int rows, int columns)
{
    struct buffer shape = {0};
    for (int i = 0; i < tensor->dimensions; i++)
        buffer_printf(&shape, "%s%lld", i ? ", " : "", (long long)tensor->shape[i]);
    reader_fail(reader, "tensor %s has the shape [%s], but the settings call for %d by %d", tensor->name,
                buffer_str(&shape).data, rows, columns);
    buffer_free(&shape);
}

static void fail_on_absence(struct reader *reader, struct name name)
{
    struct str spellings = spellings_of(reader, name), first;
    next_spelling(&spellings, &first);
    char *full = full_name(reader, first);
    reader_fail(reader, "tensor %s is missing", full);
    free(full);
}

static void mark_taken(struct reader *reader, const struct tensor *tensor)
{
    reader->taken[tensor - reader->checkpoint->tensors.items] = true;
}

/* NULL after any failure. */
static const struct tensor *take_tensor(struct reader *reader, struct name name, int rows, int columns)
{
    const struct tensor *tensor = find_tensor(reader, name);
    if (!tensor)
        fail_on_absence(reader, name);
    else if (!tensor->type->unpack)
        reader_fail(reader, "tensor %s is stored as %s, which Roton cannot run; use %s", tensor->name,
                    tensor->type->name,
                    reading_gguf(reader) ? "this model's Q4_K_M, Q5_K_M, Q6_K or Q8_0 file"
                                         : "the model's BF16 folder with --quantize, or its Q4_K_M GGUF file");
    else if (!has_shape(tensor, rows, columns))
        fail_on_shape(reader, tensor, rows, columns);
    if (!tensor || reader->failed)
        return NULL;
    mark_taken(reader, tensor);
    return tensor;
}

float *new_vector(struct reader *reader, size_t count)
{
    struct described_layer *layer = current_layer(reader);
    assert(layer->vector_count < MAX_LAYER_VECTORS);
    float *values = xcalloc(count, sizeof *values);
    layer->vectors[layer->vector_count++] = (struct layer_vector){values, count};
    return values;
}

float *take_values(struct reader *reader, struct name name, int rows, int columns)
{
    const struct tensor *tensor = take_tensor(reader, name, rows, columns);
    if (tensor && (int64_t)rows * columns > MAX_WIDTH)
        reader_fail(reader, "tensor %s has more than %d values", tensor->name, MAX_WIDTH);
    if (!tensor || reader->failed)
        return new_vector(reader, (size_t)columns);

    int count = rows * columns;
    reader->description->parameters += count;
    float *values = new_vector(reader, (size_t)count);
    struct matrix_row row = matrix_row_new(count);
    tensor->type->unpack(tensor->data, count, &row);
    matrix_row_values(&row, tensor->type->layout, count, values);
    matrix_row_free(&row);
    file_release_pages(tensor->data, tensor->size);
    for (int i = 0; i < count; i++)
        if (!isfinite(values[i]))
            reader_fail(reader, "tensor %s holds a value that is not finite; the file is damaged", tensor->name);
    return values;
}

/* Rows that are no multiple of 256 take small blocks, and rows that are no multiple of 32 stay as they are. */
static enum layout_id choose_layout(enum quantize quantize, enum q4_bits bits, const struct matrix_source *source)
{
    static const struct {
        enum layout_id large_blocks, small_blocks;
    } q4_layouts[] = {
        [BITS_4] = {LAYOUT_4_MIN_256, LAYOUT_5_ZERO_32},
        [BITS_5] = {LAYOUT_5_MIN_256, LAYOUT_5_MIN_32},
        [BITS_6] = {LAYOUT_6_ZERO_256, LAYOUT_8_ZERO_32},
        [BITS_8] = {LAYOUT_8_ZERO_32, LAYOUT_8_ZERO_32},
    };
    if (quantize == QUANTIZE_NONE || layouts[source->layout].block || source->columns % 32)
        return source->layout;
    if (quantize == QUANTIZE_Q8)
        return LAYOUT_8_ZERO_32;
    return source->columns % 256 ? q4_layouts[bits].small_blocks : q4_layouts[bits].large_blocks;
}

/* X.scales or X.biases, for the tensor X.weight. */
static const struct tensor *find_companion(const struct reader *reader, const struct tensor *tensor, const char *ending)
{
    const char *dot = tensor && !reading_gguf(reader) ? strrchr(tensor->name, '.') : NULL;
    if (!dot)
        return NULL;
    char *name = xformat("%.*s.%s", (int)(dot - tensor->name), tensor->name, ending);
    const struct tensor *companion = tensor_list_find(&reader->checkpoint->tensors, name);
    free(name);
    return companion;
}

static bool take_weights(struct reader *reader, struct name name, int rows, int columns, struct stored_weights *weights)
{
    const struct tensor *tensor = find_tensor(reader, name);
    struct mlx_format mlx = {.scales = find_companion(reader, tensor, "scales"),
                             .biases = find_companion(reader, tensor, "biases")};
    struct error why;
    if (!mlx.scales) {
        take_tensor(reader, name, rows, columns);
    } else if (mlx_measure(&mlx, tensor, rows, columns, &why)) {
        mark_taken(reader, tensor);
        mark_taken(reader, mlx.scales);
        mark_taken(reader, mlx.biases);
    } else {
        reader_fail(reader, "%s", why.message);
    }
    *weights = (struct stored_weights){tensor, rows, columns, mlx};
    reader->description->parameters += (int64_t)rows * columns;
    return !reader->failed;
}

static void add_matrix(struct reader *reader, const struct stored_weights *weights, int first_row,
                       const struct matrix_request *request)
{
    struct described_layer *layer = current_layer(reader);
    assert(layer->matrix_count < MAX_LAYER_MATRICES);
    struct layer_matrix *matrix = &layer->matrices[layer->matrix_count++];
    matrix->stored = stored_matrix_new(weights, first_row, request->rows, request->paired_head);
    matrix->original = stored_matrix_source(matrix->stored);
    enum layout_id layout = choose_layout(reader->quantize, request->bits, &matrix->original);
    *request->out = layout == matrix->original.layout ? matrix->original : quantized_source(&matrix->original, layout);
    matrix->source = request->out;
    reader->quantized_any |= layout != matrix->original.layout;
}

void take_matrix(struct reader *reader, struct matrix_request request, int columns)
{
    struct stored_weights weights;
    if (take_weights(reader, request.name, request.rows, columns, &weights))
        add_matrix(reader, &weights, 0, &request);
}

void take_matrices(struct reader *reader, struct name fused, const struct matrix_request *requests, int count,
                   int columns)
{
    if (!find_tensor(reader, fused)) {
        for (int i = 0; i < count; i++)
            take_matrix(reader, requests[i], columns);
        return;
    }
    int rows = 0;
    for (int i = 0; i < count; i++)
        rows += requests[i].rows;
    struct stored_weights weights;
    if (!take_weights(reader, fused, rows, columns, &weights))
        return;
    for (int i = 0, first_row = 0; i < count; first_row += requests[i++].rows)
        add_matrix(reader, &weights, first_row, &requests[i]);
}
