#version 450
// The product for a few rows on cooperative matrices, where blocks are 256 columns. A workgroup takes one panel and
// THREAD_ROWS rows. Its slots are that panel's next blocks, and after each round a team adds a row's terms in order.
#define SLOTS_ARE_BLOCKS true
#include "matrix.glsl"

const int OWN_ROWS = (THREAD_ROWS * TEAM + THREADS - 1) / THREADS;
const int SLOT_WORDS = PANEL * OUTPUT_STRIDE, TERM_STRIDE = PANEL + 4;

void take_chunk(int block, int chunk)
{
    stage_chunk(block, chunk);
    subgroupBarrier();
    multiply_run(chunk, 0), multiply_run(chunk, 1);
    subgroupBarrier();
}

// The terms take the place of the slot's weights.
void take_block(int block)
{
    clear_totals();
    take_chunks(block);
    load_scales(0);
    subgroupBarrier();
    [[unroll]] for (int down = 0; down < DOWN; down++) {
        make_terms(down, 0);
        [[unroll]] for (int across = 0; across < ACROSS; across++)
            STORE_PIECE(terms[across], CREW_SLOT * SLOT_WORDS + down * MATRIX_N * TERM_STRIDE, TERM_STRIDE);
    }
}

vec4 add_round(vec4 sum, int row, int count)
{
    [[unroll]] for (int slot = 0; slot < SLOTS; slot++) {
        vec4 term = stored_outputs(slot * SLOT_WORDS + row * TERM_STRIDE);
        sum = slot < count ? fma(term, vec4(row_scales[slot * THREAD_ROWS + row]), sum) : sum;
    }
    return sum;
}

void main()
{
    tile own = tile_at(GROUP_ID.x);
    start_staging(own, GROUP_ID.y);
    first_row = CREW_SLOT * THREAD_ROWS, first_output = CREW_SLOT * PANEL;
    vec4 sums[OWN_ROWS];
    [[unroll]] for (int i = 0; i < OWN_ROWS; i++)
        sums[i] = vec4(0);
    for (int first = 0; first < stretch_count(); first += SLOTS) {
        int block = min(first + CREW_SLOT, stretch_count() - 1);
        fetch_stretch(block);
        fetch_chunk(block, 0), fetch_chunk(block, 1), fetch_chunk(block, 2), fetch_chunk(block, 3);
        if (first != 0)
            barrier();
        take_block(block); // also past the end: lavapipe needs all subgroups to pass as many barriers
        barrier();
        [[unroll]] for (int i = 0; i < OWN_ROWS; i++)
            if (THREAD + i * THREADS < THREAD_ROWS * TEAM)
                sums[i] = add_round(sums[i], (THREAD + i * THREADS) / TEAM, stretch_count() - first);
    }
    [[unroll]] for (int i = 0; i < OWN_ROWS; i++)
        deliver(own, GROUP_ID.y, (THREAD + i * THREADS) / TEAM, sums[i]);
}
