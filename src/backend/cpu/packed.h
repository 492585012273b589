/* Packing matrices into panels (backend/panel_format.h), and reading them back. */
#pragma once

#include <assert.h>
#include <string.h>

#include "backend/cpu/arena.h"
#include "backend/panel_format.h"
#include "base/pool.h"

enum {
    SLAB = 256, /* the columns that a kernel takes at a time: one large block, or several small ones */
    SLAB_QUADS = SLAB / 4,
    MAX_GROUPS = 16, /* in a slab */
};

/* Kernels are specialised by inlining constants, and their loops are written out so that arrays can live in
 * registers. With a sanitizer's checks in every copy, that would take minutes to compile.
 * A function that only prefetches must be INLINE too, or GCC drops its calls as having no effect. */
// NOLINTBEGIN(bugprone-macro-parentheses): `i` is declared
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define INLINE static __attribute__((unused, noinline))
#define UNROLLED(i, count) for (int i = 0; (i) < (count); (i)++)
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; (i) < (count); (i)++)
#endif
// NOLINTEND(bugprone-macro-parentheses)

/* A coded layout's traits, as constants where `layout` is one. */
INLINE struct layout coding_of(enum layout_id layout)
{
#define CODING_ENTRY(id, ...) [id] = {__VA_ARGS__},
    static const struct layout codings[LAYOUT_COUNT] = {CODED_LAYOUTS(CODING_ENTRY)};
#undef CODING_ENTRY
    struct layout coding = codings[layout];
    assert(coding.block);
    return coding;
}

static inline uint32_t load_word(const void *bytes)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static inline uint32_t get_word(const uint8_t *lines, int line, int lane)
{
    return load_word(lines + line * LINE_BYTES + lane * 4);
}

static inline void put_word(uint8_t *lines, int line, int lane, uint32_t word)
{
    memcpy(lines + line * LINE_BYTES + lane * 4, &word, sizeof word);
}

/* It may be a stack of experts' matrices. `rows` and `panel_count` are those of one. */
struct packed_matrix {
    enum layout_id layout;
    int rows, columns;
    int panel_count; /* the last is filled up with zeros */
    size_t panel_bytes;
    uint8_t *panels;
    float *row_scales;             /* for each lane of each panel; NULL when all are 1 */
    float *biases;                 /* likewise; NULL when there are none */
    const struct compact *compact; /* the panels' form, or NULL if kernels read them as they are */
    struct paged_stack *paged;     /* NULL when all panels are resident */
};

/* The sizes, with no memory yet. */
struct packed_matrix packed_matrix_plan(const struct matrix_source *source, int stack);

/* Packs these rows of the source, counted through the whole stack. */
void packed_matrix_fill(const struct packed_matrix *matrix, const struct matrix_source *source, int first, int count);

bool packed_matrix_load(struct packed_matrix *matrix, const struct matrix_source *source, int stack,
                        struct arena *arena, struct pool *pool, struct error *err);
bool packed_matrix_load_bias(struct packed_matrix *matrix, const struct matrix_source *source, struct arena *arena,
                             struct error *err);

/* One output's share of a coded block, unpacked: weight i is scale * products[i] - min * sub_mins[i / group]. */
struct unpacked_block {
    int16_t products[SLAB];
    uint8_t sub_mins[MAX_GROUPS];
    float scale, min;
};

void unpack_block(enum layout_id layout, const uint8_t *block, int lane, struct unpacked_block *out);

void packed_matrix_row(const struct packed_matrix *matrix, int row, float *values);
