/* A checkpoint read as layer specs, checked in full before a back end sees any of it. */
#pragma once

#include "model/lower.h"
#include "model/model.h"
#include "weights/checkpoint.h"
#include "weights/quantize_cache.h"

enum { MAX_LAYER_MATRICES = 12, MAX_LAYER_VECTORS = 32 };

/* A spec and what it points to. */
struct described_layer {
    struct layer_spec spec;
    int block; /* that it is a part of */
    struct layer_matrix {
        struct stored_matrix *stored;
        struct matrix_source original; /* what a quantising source reads */
        struct matrix_source *source;  /* in the spec */
    } matrices[MAX_LAYER_MATRICES];
    struct layer_vector {
        float *values;
        size_t count;
    } vectors[MAX_LAYER_VECTORS];
    struct matrix_source joined; /* of take_side_by_side */
    float *derived;              /* from its vectors and settings, so no part of the fingerprint; or NULL */
    int matrix_count, vector_count;
};

struct description {
    struct checkpoint *checkpoint, *drafter_checkpoint;
    const char *family;
    int vocabulary, hidden, max_context;
    int64_t parameters;
    bool quantized_any;
    bool reads_files;    /* a table is read from the checkpoint while the model runs */
    bool tied;           /* the head shares the embedding's table */
    bool grid_positions; /* as in struct model */
    struct block_drafting *blocks;
    struct description *draft_model;  /* or NULL. Its layers are lowered after these */
    struct matrix_source unpadded[2]; /* what a draft model's tables read, if they had to be padded */
    struct pooling *pooling;          /* NULL for a model that generates */
    struct described_layer **layers;
    int layer_count;
    struct quantize_cache *quantize_cache; /* that its quantised matrices are read through, or NULL */
};

/* Refuses a checkpoint with any tensor or setting that would change the arithmetic and that Roton does not follow. */
struct description *description_read(const char *path, const struct model_options *options, struct error *err);
void description_free(struct description *description);

struct graph description_lower(const struct description *description, struct capabilities can);

/* Appends a hash of each vector and matrix, once a back end has read them. */
void description_record(const struct description *description, struct buffer *record);
