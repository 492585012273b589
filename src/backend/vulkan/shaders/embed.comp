#version 450
// OP_EMBED: a row of the table's panels, or the row's own embedding.
#include "common.glsl"
#include "emit.glsl"
#include "panels.glsl"

ARGUMENTS(embed_args);

vec4 coded_quad(uint64_t panel, int part, int own)
{
    uint64_t block = plus(panel, COLUMN / BLOCK * BLOCK_BYTES);
    int column = COLUMN % BLOCK;
    uvec4 bytes = load_quad(block, column / RUN, column % RUN / 4, part);
    sub_lines subs = load_subs(block, column / GROUP, part);
    ivec4 products = sub_scales(subs, column / GROUP)[own] * (signed_bytes(bytes[own]) - BYTE_ZERO);
    vec4 values = block_scales(block, part)[own] * vec4(products);
    return HAS_MIN != 0 ? values - block_mins(block, part)[own] * float(sub_mins(subs, column / GROUP)[own])
                        : values;
}

vec4 table_quad(int token)
{
    uint64_t panel = args.panels + uint64_t(token / PANEL) * uint(args.panel_bytes);
    int part = token % PANEL / 4, own = token % 4;
    vec4 values;
    if (CODED)
        values = coded_quad(panel, part, own);
    else
        [[unroll]] for (int i = 0; i < 4; i++)
            values[i] = float_column(panel, COLUMN, i, part)[own];
    return (args.row_scales != 0 ? values * Floats(args.row_scales).at[token] : values) * args.scale;
}

void main()
{
    load_tables(args.grid);
    uint64_t embedding = args.by_token != 0 ? 0 : Rows(args.rows).at[ROW].embedding;
    vec4 x = vec4(0);
    if (COLUMN < args.to.floats.width)
        x = embedding != 0 ? get(embedding, COLUMN) : table_quad(Rows(args.rows).at[ROW].token);
    emit(args.to, x);
}
