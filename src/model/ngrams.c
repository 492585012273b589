#include "model/ngrams.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "model/blocks.h"

/* Hashing the whole table would read tens of gigabytes at every start, so the fingerprint takes only so many rows. */
enum { FINGERPRINT_ROWS = 256 };

enum { ASKED_BYTES = 4096, ASKED_PAGES = 1 << 18 }; /* the last gibibyte, which the page cache probably still has */

struct shard {
    struct stored_weights weights;
    int first_row;
};

struct stored_table {
    struct ngram_table table;
    struct shard *shards;
    int shard_count, rows;
    float scale;
    _Atomic uint32_t asked[ASKED_PAGES];
};

static const struct name key_name = {"ple.key_proj.weight", "ple_key.weight"};
static const struct name table_name = {"ple.ple_embedding.ngram_embedding.weight", "/per_layer_token_embd.weight"};

static const struct shard *shard_of(const struct stored_table *stored, int row)
{
    int low = 0, high = stored->shard_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(stored->shards[middle].first_row <= row ? &low : &high) = middle;
    }
    return &stored->shards[low];
}

/* Asking takes a system call, which for a page that is in memory costs more than reading its row. */
static bool was_asked_for(struct stored_table *stored, const void *bytes)
{
    uint32_t page = (uint32_t)((uintptr_t)bytes / ASKED_BYTES);
    _Atomic uint32_t *slot = &stored->asked[page % ASKED_PAGES];
    return *slot == page || atomic_exchange(slot, page) == page;
}

static void prefetch_row(struct ngram_table *table, int row)
{
    struct stored_table *stored = (struct stored_table *)table;
    const struct shard *shard = shard_of(stored, row);
    for (enum part_role role = 0; role < MAX_PARTS && shard->weights.parts[role].tensor; role++) {
        const uint8_t *bytes = stored_row(&shard->weights, role, row - shard->first_row);
        size_t size = shard->weights.parts[role].row_bytes;
        if (shard->weights.parts[role].sharing_rows == 1 &&
            was_asked_for(stored, bytes) + was_asked_for(stored, bytes + size - 1) < 2)
            file_prefetch(bytes, size);
    }
}

static void read_rows(const struct ngram_table *table, const int *rows, int count, float *values)
{
    const struct stored_table *stored = (const struct stored_table *)table;
    struct matrix_row unpacked = matrix_row_new(table->columns);
    for (int i = 0; i < count; i++, values += table->columns) {
        const struct shard *shard = shard_of(stored, rows[i]);
        unpacked.row_scale = 1;
        shard->weights.unpack(&shard->weights, rows[i] - shard->first_row, &unpacked);
        unpacked.row_scale *= stored->scale;
        matrix_row_values(&unpacked, shard->weights.layout, table->columns, values);
    }
    matrix_row_free(&unpacked);
}

void ngram_table_free(struct ngram_table *table)
{
    struct stored_table *stored = (struct stored_table *)table;
    free(stored->shards);
    free(stored);
}

/* An FP8 table's shards share one scale, which lies beside the name that the whole table would have. */
static void add_shard(struct reader *reader, struct stored_table *stored, const struct tensor *tensor)
{
    const struct tensor_list *tensors = &reader->checkpoint->tensors;
    int64_t rows = tensor->dimensions == 2 ? tensor->shape[0] : 0;
    if (rows < 1 || rows > INT_MAX - stored->rows) {
        reader_fail(reader, "tensor %s is no part of an n-gram table of up to %d rows", tensor->name, INT_MAX);
        return;
    }
    struct tensor whole = *tensor;
    whole.name = xformat("%s%s", reader->scope, table_name.folder);
    bool shares_scale = find_tensor(reader, NAME("ple.ple_embedding.ngram_embedding.weight_scale", NULL));
    struct shard shard = {.first_row = stored->rows};
    struct error why;
    if (!stored_weights_identify(&shard.weights, tensors, shares_scale ? &whole : tensor,
                                 (struct extent){1, (int)rows, stored->table.columns}, &why))
        reader_fail(reader, "%s", why.message);
    free(whole.name);
    shard.weights.parts[PART_CODES].tensor = tensor;
    for (int i = 0; i < MAX_PARTS && shard.weights.parts[i].tensor; i++)
        reader->taken[shard.weights.parts[i].tensor - tensors->items] = true;
    stored->shards = xrealloc(stored->shards, (size_t)stored->shard_count + 1, sizeof shard);
    stored->shards[stored->shard_count++] = shard;
    stored->rows += (int)rows;
    reader->description->parameters += rows * stored->table.columns;
}

static void take_shards(struct reader *reader, struct stored_table *stored)
{
    while (!reader->failed) {
        char *name = xformat("ple.ple_embedding.ngram_embedding.shard_%d.weight", stored->shard_count);
        const struct tensor *tensor = find_tensor(reader, NAME(name, NULL));
        free(name);
        if (!tensor)
            break;
        add_shard(reader, stored, tensor);
    }
    const struct tensor *whole = stored->shard_count ? NULL : require_tensor(reader, table_name);
    if (whole)
        add_shard(reader, stored, whole);
    struct name scale_name = NAME(NULL, "/per_layer_token_embd.scale");
    const struct tensor *scale = find_tensor(reader, scale_name);
    bool unused = scale && !reader->taken[scale - reader->checkpoint->tensors.items];
    stored->scale = unused ? *take_vector(reader, scale_name, 1) : 1;
}

/* A folder has these as tensors, and GGUF as settings. */
static void read_integers(struct reader *reader, struct name name, uint64_t *values, int count)
{
    if (reading_gguf(reader)) {
        struct json_object *list = setting(reader, name);
        if (!json_object_is_type(list, json_type_array) || json_object_array_length(list) != (size_t)count)
            reader_fail(reader, "the setting %s must list %d whole numbers", name.gguf, count);
        for (int i = 0; i < count && !reader->failed; i++)
            values[i] = (uint64_t)json_object_get_int64(json_object_array_get_idx(list, (size_t)i));
        return;
    }
    const struct tensor *tensor = require_tensor(reader, name);
    if (!tensor)
        return;
    if (strcmp(tensor->type->name, "I64") != 0 || tensor->size != (size_t)count * sizeof *values)
        reader_fail(reader, "tensor %s must hold %d integers of 64 bits", tensor->name, count);
    else
        memcpy(values, tensor->data, tensor->size);
    reader->taken[tensor - reader->checkpoint->tensors.items] = true;
}

static int read_end_token(struct reader *reader)
{
    struct json_object *id = setting(reader, NAME("eos_token_id", "ple.eos_token_id"));
    if (json_object_is_type(id, json_type_array))
        id = json_object_array_get_idx(id, 0);
    int token = json_object_is_type(id, json_type_int) ? json_object_get_int(id) : -1;
    if (token < 0 || token >= reader->description->vocabulary)
        reader_fail(reader, "the n-gram table needs an eos_token_id that is in the vocabulary");
    return token;
}

static void read_hash(struct reader *reader, struct ngram_hash *hash)
{
    hash->longest = setting_size(reader, NAME("ngram_size", "ple.ngram_size"), 3, MAX_NGRAM);
    hash->heads_each = setting_size(reader, NAME("heads_per_ngram", "ple.heads_per_ngram"), 8,
                                    MAX_NGRAM_HEADS / MAX(hash->longest - 1, 1));
    hash->end_token = read_end_token(reader);
    if (hash->longest < 2)
        reader_fail(reader, "the setting ngram_size must be at least 2");
    read_integers(reader, NAME("ple.ple_embedding.layer_multipliers", "ple.layer_multipliers"), hash->multipliers,
                  hash->longest);
    read_integers(reader, NAME("ple.ple_embedding.ngram_heads_offsets", "ple.head_offsets"), hash->first_rows,
                  ngram_heads(hash));
    read_integers(reader, NAME("ple.ple_embedding.ngram_heads_vocab_sizes", "ple.head_vocab_sizes"), hash->sizes,
                  ngram_heads(hash));
}

static void check_hash(struct reader *reader, const struct ngram_hash *hash, uint64_t rows)
{
    for (int i = 0; i < ngram_heads(hash); i++)
        if (!hash->sizes[i] || hash->sizes[i] > rows || hash->first_rows[i] > rows - hash->sizes[i])
            reader_fail(reader, "n-gram head %d does not lie within its table's %d rows", i, (int)rows);
}

static int read_columns(struct reader *reader, int heads)
{
    if (reading_gguf(reader))
        return setting_size(reader, NAME(NULL, "embedding_length_per_layer_input"), 0, MAX_HEAD_SIZE);
    int all = setting_size(reader, NAME("ple_embed_dim", NULL), reader->description->hidden, heads * MAX_HEAD_SIZE);
    return MAX(all / heads, 1);
}

/* The layer's vectors go into the model's fingerprint. */
static void sample_for_fingerprint(struct reader *reader, struct stored_table *stored)
{
    struct ngram_table *table = &stored->table;
    memcpy(new_vector(reader, sizeof table->hash / sizeof(float)), &table->hash, sizeof table->hash);
    float *values = new_vector(reader, FINGERPRINT_ROWS * (size_t)table->columns);
    int rows[FINGERPRINT_ROWS];
    for (int64_t i = 0; i < FINGERPRINT_ROWS; i++)
        prefetch_row(table, rows[i] = (int)(i * stored->rows / FINGERPRINT_ROWS));
    read_rows(table, rows, FINGERPRINT_ROWS, values);
}

static struct ngram_table *take_table(struct reader *reader)
{
    struct stored_table *stored = xcalloc(1, sizeof *stored);
    struct ngram_table *table = &stored->table;
    table->prefetch = prefetch_row, table->read = read_rows;
    read_hash(reader, &table->hash);
    table->columns = read_columns(reader, MAX(ngram_heads(&table->hash), 1));
    take_shards(reader, stored);
    check_hash(reader, &table->hash, (uint64_t)stored->rows);
    if (!reader->failed)
        sample_for_fingerprint(reader, stored);
    return table;
}

void add_any_ngrams(struct reader *reader)
{
    if (!find_tensor(reader, key_name))
        return;
    struct layer_spec *layer = &begin_layer(reader, LAYER_NGRAM)->spec;
    struct ngram_spec *spec = &layer->ngram;
    int width = reader->streams * layer->hidden;
    spec->table = take_table(reader);
    reader->description->reads_files = true;
    layer->epsilon = reader->epsilon;
    layer->norm = take_stream_norm(reader, NAME("ple.norm_query.weight", "ple_norm_query.weight"));
    spec->key_norm = take_stream_norm(reader, NAME("ple.norm_key.weight", "ple_norm_key.weight"));
    spec->conv_norm = take_stream_norm(reader, NAME("ple.norm_conv.weight", "ple_norm_conv.weight"));
    int taps = setting_size(reader, NAME("ple_conv_kernel_size", "ple.conv_kernel"), 4, MAX_SHORT_TAPS);
    spec->conv = (struct short_conv_op){CONV_SILU, taps, spec->table->hash.longest,
                                        take_taps(reader, NAME("ple.conv1d.weight", "ple_conv1d.weight"), width, taps)};
    const struct matrix_request inputs[] = {
        {key_name, width, BITS_6, &spec->key, 0},
        {NAME("ple.value_proj.weight", "ple_value.weight"), layer->hidden, BITS_6, &spec->value, 0},
    };
    take_matrices(reader, NO_NAME, inputs, COUNT_OF(inputs), ngram_heads(&spec->table->hash) * spec->table->columns);
}
