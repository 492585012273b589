/* A model's vision tower as its files describe it: its layers, and how an image is fitted to them. Nothing but
 * `description` changes once it is read, so any number of threads may use the rest. */
#pragma once

#include "base/buffer.h"
#include "image/picture.h"

enum { DEFAULT_IMAGE_TOKENS = 2048, MIN_IMAGE_TOKENS = 64, MAX_IMAGE_TOKENS = 16384 };

/* An image is scaled, and cut into views that the tower takes one at a time. */
struct image_layout {
    int width, height; /* in pixels, once it is scaled */
    int views;
    int columns, rows; /* of each view's tokens */
};

struct description;
struct reader;
struct tower;

/* Each is one file in families/, listed in tower.c. */
struct tower_family {
    const char *folder_types, *gguf_types; /* model_type; and an mmproj's projector_type, or a model's architecture */
    const char *roots;                     /* what a folder's tensors may start with */
    const char *image_token;               /* stands in the prompt for each embedding */
    const char *placeholder;               /* what a template writes for an image, with that token once */
    bool grid_positions;                   /* the text model turns an image's tokens by their rows and columns */
    bool pads_tokens;                      /* its per-layer embeddings take an image's rows for padding */

    void (*read)(struct reader *reader, struct tower *tower);
    struct image_layout (*lay_out)(const struct tower *tower, int width, int height);
    void (*cut)(const struct tower *tower, const struct picture *picture, struct picture *views);
    /* Appends the text that takes the place of the placeholder's image token. */
    void (*spell)(const struct tower *tower, struct image_layout layout, struct buffer *out);
};

extern const struct tower_family qwen35_tower, gemma4_tower, idefics3_tower;

struct tower {
    const struct tower_family *family;
    struct description *description; /* NULL once the weights are loaded */
    int max_tokens;                  /* of one image */
    bool tokens_given;               /* by the user */
    int max_view_tokens;
    int patch, merge; /* a token stands for a square of `merge` patches a side, each of `patch` pixels */
    int embedding_width;
    int min_tokens;         /* where the family scales small images up to that */
    int tile, longest_side; /* in pixels, where it cuts tiles */
    bool bidirectional;     /* in the text model's sliding windows, an image's tokens all see one another */
};

/* `path` is a folder, an mmproj file, or a GGUF model that holds its own tower. One that has no tower of a known kind
 * is ERROR_NOT_FOUND. `max_tokens` of 0 is the default. */
struct tower *tower_read(const char *path, int max_tokens, struct error *err);
/* Takes NULL. */
void tower_free(struct tower *tower);

/* An estimate of its weights and working memory, before they are loaded. */
size_t tower_bytes(const struct tower *tower);

static inline int layout_tokens(struct image_layout layout)
{
    return layout.views * layout.columns * layout.rows;
}
