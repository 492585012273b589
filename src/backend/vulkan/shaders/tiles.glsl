// What all product kernels share: which rows meet which matrix of a stack, and where their sums go.

ARGUMENTS(product_args);
INPUTS(Tiles, ivec4, 16);

struct tile {
    int matrix, first, rows;
};

tile tile_at(int index)
{
    if (MODE == STACK_CHOSEN)
        return tile(Ints(args.choices).at[index], index, 1);
    if (MODE == STACK_SORTED) {
        ivec4 listed = Tiles(args.tiles).at[index];
        return tile(listed.x, listed.y, listed.z);
    }
    return tile(GROUP_ID.z, index * THREAD_ROWS, min(args.rows - index * THREAD_ROWS, THREAD_ROWS));
}

// The workgroup's place among tiles and panels. A band of about 512 rows meets all the panels before the next band
// starts, so that its activations stay in the cache.
ivec2 place_in_bands(int workgroup_rows)
{
    int band = 512 / workgroup_rows, columns = int(gl_NumWorkGroups.x), band_size = band * int(gl_NumWorkGroups.y);
    int index = GROUP_ID.y * columns + GROUP_ID.x, first = index / band_size * band, width = min(band, columns - first);
    return ivec2(first + index % band_size % width, index % band_size / width);
}

// The row of the result. A tile that is not full repeats its last.
int row_of(tile own, int i)
{
    int place = own.first + min(i, own.rows - 1);
    return MODE == STACK_SORTED ? Ints(args.order).at[place] : place;
}

uint64_t input_of(tile own, int i)
{
    int row = MODE == STACK_CHOSEN || MODE == STACK_SORTED ? row_of(own, i) / args.pairs_per_input : row_of(own, i);
    return plus(args.from, row * args.from_bytes + (MODE == STACK_HEADS ? own.matrix * args.head_from_bytes : 0));
}

uint64_t panel_at(tile own, int panel)
{
    return args.panels + uint64_t(own.matrix * args.stack_panels + panel) * uint(args.panel_bytes);
}

void deliver(tile own, int panel, int i, vec4 sums)
{
    if (i >= own.rows)
        return;
    int column = panel * PANEL + 4 * LANE, lane = own.matrix * args.stack_panels * PANEL + column, row = row_of(own, i);
    if (args.row_scales != 0)
        sums *= get(args.row_scales, lane);
    if (args.biases != 0)
        sums += get(args.biases, lane);
    column += MODE == STACK_HEADS ? own.matrix * args.head_to_columns : 0;
    put(args.to, row, column, args.adds != 0 ? get(args.to, row, column) + sums : sums);
}
