/* The kernels that repeat the CPU's arithmetic (docs/cpu.md) on its panels. Integer sums are exact in any order, and
 * each float operation is the CPU's own, so a row has the same bits wherever its matrix lives. */
#pragma once

#include "backend/compact.h"
#include "backend/cuda/kernels.h"

enum {
    FEW_PANEL_ROWS = 8,   /* in a tile of the kernel for few rows */
    PANEL_TILE_ROWS = 64, /* in one of the others */
    PANEL_SHARED_LIMIT = 99 << 10,
    NOT_COMPACT = -1,
    NO_SLOT = -1, /* a tile with this for its expert is left out */
};

/* A stack's compact form, as kernels know it. */
struct panel_form {
    int index;            /* in `compacts`, or with floats in `fp8_compacts`; otherwise NOT_COMPACT */
    int chunk_bytes;      /* of coded panels, as they are stored */
    const uint32_t *grid; /* or NULL. It has each point's values, as signed bytes */
};

/* One matrix of a product. Its results are followed by zeros, up to a multiple of PART_ROWS. */
struct panel_part {
    struct panel_stack stack;
    int first_column; /* in the output */
    struct coded_rows input;
    struct panel_form form;
};

struct panel_product_args {
    struct panel_part parts[MAX_PARTS];
    int part_count;
    int columns, rows;
    const struct expert_tiles *tiles; /* for stacks of experts: then `rows` and `tile_count` are only bounds */
    int tile_rows, tile_count;
    bool tiles_settled;     /* an earlier product has waited for them */
    bool shared_input;      /* every tile reads the first rows */
    const int32_t *sources; /* NULL, or the input's row for each sorted row */
    const float *floats;    /* the input of float panels */
    int floats_stride;
    float *output;
    int stride;
    const char *name;
};

/* Gives rows the forms that their readers need. */
struct recode_args {
    int rows, width;
    const float *floats; /* the input; or NULL, and then it is `halves` times `gain` */
    int stride;
    struct activations halves;
    float gain;
    enum activation activation; /* of the floats, with any up projection `up_offset` columns on */
    int up_offset;
    int head_rows, head_columns; /* if not 0, each run of so many rows is the next head's columns of the first rows */

    struct coded_rows to_codes; /* each of these may be absent */
    struct activations to_halves;
    float *to_floats;
    int to_stride;
};

/* Tells the host that a product's input is in its memory. With experts, it also gives the host their choices, where a
 * cached expert is its complement, and turns each tile's expert into its slot in the cache. */
struct handoff_args {
    int experts, used;
    const struct expert_choice *chosen;
    struct expert_tiles *tiles;
    const int32_t *slots;  /* these three are mapped host memory. NULL if there is no cache */
    int32_t *host_choices; /* [rows][CHOICE_STRIDE] */
    volatile int32_t *ready;
};

/* Copies the CPU's results from mapped host memory, and pads them with zeros to a multiple of PART_ROWS. */
struct fetch_args {
    float *to;
    const float *from;
    int width, stride;
    const struct expert_choice *placed; /* NULL without experts */
    const int32_t *host_choices;        /* the row of `from` for each choice, or negative if it has none */
    int used;
};

/* Up to here, the kernel for few rows is the faster. */
static inline int panel_tile_rows(int rows)
{
    return rows <= 6 * FEW_PANEL_ROWS ? FEW_PANEL_ROWS : PANEL_TILE_ROWS;
}

void launch_recode(const struct launch *launch, const struct recode_args *args);
void launch_handoff(const struct launch *launch, const struct handoff_args *args);
void launch_fetch(const struct launch *launch, const struct fetch_args *args);
/* For coded parts, with tiles of each size; and for one float part, with tiles of PANEL_TILE_ROWS. */
void launch_panel_streams(const struct launch *launch, const struct panel_product_args *args);
void launch_panel_tiles(const struct launch *launch, const struct panel_product_args *args);
void launch_float_panels(const struct launch *launch, const struct panel_product_args *args);
/* As struct embed_op says, with a scale that is not 0. */
void launch_panel_embed(const struct launch *launch, const struct panel_part *table, int columns, float *output,
                        int stride, float scale, bool by_token);

static inline void launch_coded_panels(const struct launch *launch, const struct panel_product_args *args)
{
    (args->tile_rows == FEW_PANEL_ROWS ? launch_panel_streams : launch_panel_tiles)(launch, args);
}
