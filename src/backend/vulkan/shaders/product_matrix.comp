#version 450
// The product for many rows on int8 cooperative matrices, with the other kernels' bits. A workgroup takes THREAD_ROWS
// rows against two panels, and each subgroup a square of 32 of those. Columns pass through shared memory 64 at a time,
// while the next 64 wait in registers.
//
// Sub-scales are multiplied into the codes, so that a block of 256 is one integer sum. The products need 16 bits, and
// are held as two planes of signed bytes: high * 256 + low. The sum for the mins is 32 more columns of the same kind.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "common.glsl"
#include "panels.glsl"
#include "tiles.glsl"

#define Activations coopmat<int8_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Weights coopmat<int8_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Totals coopmat<int, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

const int ROWS = THREAD_ROWS, OUTPUT_COUNT = MATRIX_PANELS * PANEL, SQUARE = 32;
const int DOWN = SQUARE / MATRIX_M, ACROSS = SQUARE / MATRIX_N, PIECES = DOWN * ACROSS;
const bool HAS_SUBS = GROUP != BLOCK;
const int PLANES = HAS_SUBS ? 2 : 1;
const int QUADS = MATRIX_CHUNK / 4, RUNS = MATRIX_CHUNK / 32;
// Words of a line of shared memory: a chunk, the columns for the mins, and padding that spreads lines over the banks.
const int STRIDE = QUADS + (HAS_SUBS && HAS_MIN != 0 ? 8 : 0) + 4;
const int WEIGHT_WORDS = ROWS * STRIDE, STAGED_WORDS = WEIGHT_WORDS + PLANES * OUTPUT_COUNT * STRIDE;
const int RESULT_WORDS = ROWS / SQUARE * MATRIX_M * OUTPUT_COUNT;

shared uint words[STAGED_WORDS > RESULT_WORDS ? STAGED_WORDS : RESULT_WORDS];
shared float row_scales[RUNS * ROWS], row_sums[RUNS * ROWS], scales[RUNS * OUTPUT_COUNT], mins[RUNS * OUTPUT_COUNT];

// A thread fetches thirds of run records, and quads of four outputs.
const int ROW_THIRDS = 3 * RUNS, BLOCK_CHUNKS = HAS_SUBS ? BLOCK / MATRIX_CHUNK : 1;
const int OWN_THIRDS = (ROWS * ROW_THIRDS + THREADS - 1) / THREADS;
const int OWN_QUADS = (OUTPUT_COUNT / 4 * QUADS + THREADS - 1) / THREADS;

uint64_t third_sources[OWN_THIRDS], panel_sources[OWN_QUADS];
uvec4 thirds[OWN_THIRDS];
struct fetched_quad {
    uvec4 low, high; // lines of codes. Of a compact form, the first is the finished bytes
    uvec4 halves;    // four scales and four mins
    sub_lines subs;
} quads[OWN_QUADS];

// Unless the form is compact, nothing here uses what it loads, so it waits for none of it.
void fetch(int chunk)
{
    [[unroll]] for (int i = 0; i < OWN_THIRDS; i++)
        thirds[i] = Words4(third_sources[i]).at[chunk * ROW_THIRDS];
    [[unroll]] for (int i = 0; i < OWN_QUADS; i++) {
        int item = THREAD + i * THREADS, part = item / QUADS % TEAM, quad = item % 8;
        uint column = chunk * MATRIX_CHUNK + item % QUADS * 4, own = column % BLOCK;
        uint64_t block = plus(panel_sources[i], int(column / BLOCK) * BLOCK_BYTES);
        int first_line = int(own / RUN) * RUN_LINES;
        if (IS_COMPACT) {
            quads[i].low = load_quad(block, int(own / RUN), quad, part);
        } else {
            quads[i].low = line_at(block, CODES_OFFSET, first_line + low_line(quad), part);
            quads[i].high = line_at(block, CODES_OFFSET, first_line + high_line(quad), part);
        }
        bool starts_block = uint(chunk) % BLOCK_CHUNKS == 0;
        if (starts_block || !SIX_BIT_SUBS)
            quads[i].subs = load_subs(block, int(own / GROUP), part);
        if (starts_block)
            quads[i].halves = uvec4(Words2(block).at[part], HAS_MIN != 0 ? Words2(block).at[TEAM + part] : uvec2(0));
    }
}

void stage_third(int i, int first_run)
{
    int item = THREAD + i * THREADS, row = item / ROW_THIRDS, run = item % ROW_THIRDS / 3;
    if (row >= ROWS)
        return;
    if (item % 3 < 2) {
        [[unroll]] for (int k = 0; k < 4; k++)
            words[4 * (row * (STRIDE / 4) + 2 * run + item % 3) + k] = thirds[i][k];
        return;
    }
    uvec4 rest = thirds[i];
    row_scales[run * ROWS + row] = uintBitsToFloat(rest.z);
    if (HAS_MIN != 0 && HAS_SUBS) // each half's sum, as a low and a high byte
        words[row * STRIDE + QUADS + first_run + run] = (rest.x + (rest.y << 16) + 0x80808080u) ^ 0x80808080u;
    else if (HAS_MIN != 0)
        row_sums[run * ROWS + row] = float(int(rest.x + rest.y));
}

void stage_quad(int i, int first_run)
{
    const int HIGH_PLANE = OUTPUT_COUNT * STRIDE;
    int item = THREAD + i * THREADS, first = item / QUADS * 4, run = item % QUADS / 8;
    if (first >= OUTPUT_COUNT)
        return;
    uvec4 bytes = IS_COMPACT ? quads[i].low : quad_bytes(quads[i].low, quads[i].high, item % 8);
    int group = int(uint(first_run * RUN + item % QUADS * 4) / GROUP);
    ivec4 subs = sub_scales(quads[i].subs, group);
    [[unroll]] for (int k = 0; k < 4; k++) {
        int at = WEIGHT_WORDS + (first + k) * STRIDE + item % QUADS;
        if (!HAS_SUBS) {
            words[at] = BYTE_ZERO > 0 ? ((bytes[k] | 0x80808080u) - BYTE_ZERO * 0x01010101u) ^ 0x80808080u : bytes[k];
            continue;
        }
        // Two products at a time, each raised by 0x8080 so that neither borrows and both its bytes come out signed.
        uint codes = HAS_TABLE != 0 ? bytes[k] ^ 0x80808080u : bytes[k], sub = uint(subs[k]);
        uint raised = (0x8080u - sub * (HAS_TABLE != 0 ? 128 : BYTE_ZERO)) * 0x10001u;
        uint even = (codes & 0x00ff00ffu) * sub + raised, odd = (codes >> 8 & 0x00ff00ffu) * sub + raised;
        words[at] = (even & 0x00ff00ffu | odd << 8 & 0xff00ff00u) ^ 0x80808080u;
        words[at + HIGH_PLANE] = (even >> 8 & 0x00ff00ffu | odd & 0xff00ff00u) ^ 0x80808080u;
    }
    if (item % 8 != 0)
        return;
    ivec4 min_pairs = sub_mins(quads[i].subs, group) | sub_mins(quads[i].subs, group + 16 / GROUP) << 16;
    vec4 own_scales = widen_halves(quads[i].halves.xy), own_mins = widen_halves(quads[i].halves.zw);
    [[unroll]] for (int k = 0; k < 4; k++) {
        if (first_run == 0)
            scales[run * OUTPUT_COUNT + first + k] = own_scales[k];
        if (first_run == 0 && HAS_MIN != 0)
            mins[run * OUTPUT_COUNT + first + k] = own_mins[k];
        if (HAS_MIN != 0 && HAS_SUBS) {
            int at = WEIGHT_WORDS + (first + k) * STRIDE + QUADS + first_run + run;
            words[at] = min_pairs[k], words[at + HIGH_PLANE] = min_pairs[k] << 8;
        }
    }
}

int first_row, first_output; // of the subgroup's square
Totals totals[PLANES * PIECES];
Sums sums[PIECES];

void clear_totals()
{
    [[unroll]] for (int i = 0; i < PLANES * PIECES; i++)
        totals[i] = Totals(0);
}

Activations activations_at(int down, int word)
{
    Activations x;
    coopMatLoad(x, words, (first_row + down * MATRIX_M) * STRIDE + word, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
    return x;
}

Weights weights_at(int plane, int across, int word)
{
    Weights w;
    coopMatLoad(w, words, WEIGHT_WORDS + (plane * OUTPUT_COUNT + first_output + across * MATRIX_N) * STRIDE + word,
                STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
    return w;
}

// Adds the 32 columns from this word on to the totals of `count` pieces from `first`: all, or one.
void multiply(int word, int first, int count)
{
    int downs = count == 1 ? 1 : DOWN, acrosses = count == 1 ? 1 : ACROSS;
    [[unroll]] for (int k = 0; k < 32 / 4; k += MATRIX_K / 4) {
        Activations x[DOWN];
        [[unroll]] for (int down = 0; down < downs; down++)
            x[down] = activations_at(first / ACROSS + down, word + k);
        [[unroll]] for (int i = 0; i < acrosses * PLANES; i++) {
            Weights w = weights_at(i % PLANES, first % ACROSS + i / PLANES, word + k);
            [[unroll]] for (int down = 0; down < downs; down++) {
                int at = (first + down * ACROSS) * PLANES + i;
                totals[at] = coopMatMulAdd(x[down], w, totals[at]);
            }
        }
    }
}

Sums take_totals(int piece)
{
    Totals whole = HAS_SUBS ? totals[piece * PLANES + PLANES - 1] * 256 + totals[piece * PLANES] : totals[piece];
    [[unroll]] for (int plane = 0; plane < PLANES; plane++)
        totals[piece * PLANES + plane] = Totals(0);
    return Sums(whole);
}

// Which elements a thread holds is not known. But a stride of 0 gives it their rows' values, or their outputs'.
#define LOAD_BY_ROW(matrix, array, run)                                                                                \
    coopMatLoad(matrix, array, (run)*ROWS + first_row + piece / ACROSS * MATRIX_M, 0,                                  \
                gl_CooperativeMatrixLayoutColumnMajor)
#define LOAD_BY_OUTPUT(matrix, array, run)                                                                             \
    coopMatLoad(matrix, array, (run)*OUTPUT_COUNT + first_output + piece % ACROSS * MATRIX_N, 0,                       \
                gl_CooperativeMatrixLayoutRowMajor)

void end_block(int run)
{
    [[unroll]] for (int piece = 0; piece < PIECES; piece++) {
        Sums term = take_totals(piece), min_total, factor;
        if (HAS_MIN != 0 && HAS_SUBS) {
            multiply(QUADS, piece, 1);
            min_total = take_totals(piece);
        } else if (HAS_MIN != 0) {
            LOAD_BY_ROW(min_total, row_sums, run);
            if (BLOCK == 64) {
                LOAD_BY_ROW(factor, row_sums, 0);
                min_total += factor;
            }
            if (BYTE_ZERO < 0) // integers under 2^24, so this is exact
                term += min_total * float(-BYTE_ZERO);
        }
        LOAD_BY_OUTPUT(factor, scales, run);
        [[unroll]] for (int e = 0; e < term.length(); e++)
            term[e] = factor[e] * term[e];
        if (HAS_MIN != 0) {
            LOAD_BY_OUTPUT(factor, mins, run);
            [[unroll]] for (int e = 0; e < term.length(); e++)
                term[e] = fma(-factor[e], min_total[e], term[e]);
        }
        LOAD_BY_ROW(factor, row_scales, run);
        [[unroll]] for (int e = 0; e < term.length(); e++)
            sums[piece][e] = fma(term[e], factor[e], sums[piece][e]);
    }
}

// Rows of a tile need not lie together, so the sums leave through shared memory.
void deliver_squares(tile own, int first_panel)
{
    [[unroll]] for (int down = 0; down < DOWN; down++) {
        barrier();
        [[unroll]] for (int across = 0; across < ACROSS; across++)
            coopMatStore(sums[down * ACROSS + across], words,
                         first_row / SQUARE * MATRIX_M * OUTPUT_COUNT + first_output + across * MATRIX_N, OUTPUT_COUNT,
                         gl_CooperativeMatrixLayoutRowMajor);
        barrier();
        for (int at = 4 * THREAD; at < RESULT_WORDS; at += 4 * THREADS) {
            int line = at / OUTPUT_COUNT, panel = first_panel + at % OUTPUT_COUNT / PANEL;
            if (panel < args.panel_count)
                deliver(own, panel, line / MATRIX_M * SQUARE + down * MATRIX_M + line % MATRIX_M,
                        uintBitsToFloat(uvec4(words[at], words[at + 1], words[at + 2], words[at + 3])));
        }
    }
}

void main()
{
    ivec2 place = place_in_bands(ROWS);
    tile own = tile_at(place.x);
    if (own.rows <= 0)
        return;
    load_tables(args.grid);
    first_row = int(gl_SubgroupID) / MATRIX_PANELS * SQUARE, first_output = int(gl_SubgroupID) % MATRIX_PANELS * SQUARE;
    [[unroll]] for (int i = 0; i < OWN_THIRDS; i++) {
        int item = THREAD + i * THREADS;
        third_sources[i] = plus(input_of(own, item / ROW_THIRDS), item % ROW_THIRDS * 16);
    }
    [[unroll]] for (int i = 0; i < OWN_QUADS; i++) {
        int panel = place.y * MATRIX_PANELS + (THREAD + i * THREADS) / (QUADS * TEAM);
        panel_sources[i] = panel_at(own, min(panel, args.panel_count - 1));
    }
    clear_totals();
    [[unroll]] for (int piece = 0; piece < PIECES; piece++)
        sums[piece] = Sums(0);

    int chunks = args.columns / MATRIX_CHUNK;
    fetch(0);
    for (int first = 0; first < chunks; first += BLOCK_CHUNKS) {
        [[dont_unroll]] for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++) {
            barrier();
            [[unroll]] for (int i = 0; i < OWN_THIRDS; i++)
                stage_third(i, chunk * RUNS);
            [[unroll]] for (int i = 0; i < OWN_QUADS; i++)
                stage_quad(i, chunk * RUNS);
            fetch(min(first + chunk + 1, chunks - 1));
            barrier();
            if (first_row >= own.rows)
                continue;
            [[unroll]] for (int run = 0; run < RUNS; run++) {
                multiply(run * 8, 0, PIECES);
                if (BLOCK == 32)
                    end_block(run);
            }
        }
        if (BLOCK > 32 && first_row < own.rows)
            end_block(RUNS - 1);
    }
    deliver_squares(own, place.y * MATRIX_PANELS);
}
