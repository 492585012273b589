// A block's terms on int8 cooperative matrices, with the other kernels' bits. A subgroup takes one slot's 32 outputs
// and SUBGROUP_ROWS rows, in pieces of one matrix. Each group's product is multiplied by its sub-scales, and added to
// the block's integer totals.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "common.glsl"
#include "panels.glsl"
#include "tiles.glsl"

#include "stage.glsl"

#define Weights coopmat<int8_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Activations coopmat<int8_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Totals coopmat<int, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const int DOWN = SUBGROUP_ROWS / MATRIX_N, ACROSS = PANEL / MATRIX_M; // pieces, over the rows and over the outputs
const int STEPS = 32 / MATRIX_K, HALF_STEPS = STEPS > 1 ? STEPS / 2 : 1; // products that cover a run, and half of one
const int STEP_WORDS = MATRIX_K / 4;

int first_row, first_output; // the subgroup's, in shared memory
Totals totals[DOWN * ACROSS], chunk_subs[ACROSS];
Weights w[ACROSS * 2 * HALF_STEPS];
Activations x[2 * HALF_STEPS];

// Which elements a thread holds is not known. But a stride of 0 gives it their rows' values, or their outputs'.
#define LOAD_BY_ROW(matrix, array, line)                                                                               \
    coopMatLoad(matrix, array, (line)*ROWS + first_row + down * MATRIX_N, 0, BY_ROWS)
#define LOAD_BY_OUTPUT(matrix, array, line)                                                                            \
    coopMatLoad(matrix, array, (line)*OUTPUT_COUNT + first_output + across * MATRIX_M, 0, BY_COLUMNS)

void load_activations(int down, int run, bool parted)
{
    int first = ROWS_AT + (first_row + down * MATRIX_N) * ROW_STRIDE + run * ROW_RUN_WORDS;
    [[unroll]] for (int step = 0; step < (parted ? 2 * HALF_STEPS : STEPS); step++) {
        int word = STEPS == 1 ? 4 * step : step * STEP_WORDS + (parted ? step / HALF_STEPS * 4 : 0);
        coopMatLoad(x[step], words, first + word, ROW_STRIDE, BY_COLUMNS);
    }
}

void load_weights(int across, int step, int word)
{
    coopMatLoad(w[across * 2 * HALF_STEPS + step], words, (first_output + across * MATRIX_M) * OUTPUT_STRIDE + word,
                OUTPUT_STRIDE, BY_ROWS);
}

Totals add_steps(Totals total, int across, int first, int count, int loaded_steps)
{
    [[unroll]] for (int step = first; step < first + count; step++)
        total = coopMatMulAdd(w[across * 2 * HALF_STEPS + step % loaded_steps], x[step], total);
    return total;
}

void clear_totals()
{
    [[unroll]] for (int piece = 0; piece < DOWN * ACROSS; piece++)
        totals[piece] = Totals(0);
}

void multiply_run(int chunk, int run)
{
    const int PARTS = GROUP == 16 ? 2 : 1, PART_STEPS = GROUP == 16 ? HALF_STEPS : STEPS;
    Totals factors[ACROSS * PARTS];
    [[unroll]] for (int across = 0; across < ACROSS; across++) {
        [[unroll]] for (int step = 0; step < STEPS; step++)
            load_weights(across, step, run * RUN_WORDS + step * STEP_WORDS);
        if (HAS_SUBS && run == 0)
            LOAD_BY_OUTPUT(chunk_subs[across], subs, chunk);
        [[unroll]] for (int part = 0; HAS_SUBS && part < PARTS; part++)
            [[unroll]] for (int e = 0; e < chunk_subs[0].length(); e++)
                factors[across * PARTS + part][e] = chunk_subs[across][e] << 24 - 8 * (run * PARTS + part) >> 24;
    }
    [[unroll]] for (int down = 0; down < DOWN; down++) {
        load_activations(down, run, GROUP == 16);
        [[unroll]] for (int i = 0; i < ACROSS * PARTS; i++) {
            int across = i / PARTS, piece = down * ACROSS + across;
            if (HAS_SUBS)
                totals[piece] += add_steps(Totals(0), across, i % PARTS * PART_STEPS, PART_STEPS, STEPS) * factors[i];
            else
                totals[piece] = add_steps(totals[piece], across, 0, STEPS, STEPS);
        }
    }
}

Sums own_scales[ACROSS], own_mins[ACROSS], terms[ACROSS];

// `line` is the run, where each has a scale. In a matrix 32 deep, whatever lies beside the sub-mins meets zeros.
void load_scales(int line)
{
    [[unroll]] for (int across = 0; across < ACROSS; across++) {
        LOAD_BY_OUTPUT(own_scales[across], scales, line);
        if (HAS_MIN != 0)
            LOAD_BY_OUTPUT(own_mins[across], mins, line);
        [[unroll]] for (int step = 0; HAS_SUB_MINS && step < 2 * HALF_STEPS; step++)
            load_weights(across, step, RUNS * RUN_WORDS + (STEPS == 1 ? -4 * step : step % HALF_STEPS * STEP_WORDS));
    }
}

void make_terms(int down, int line)
{
    const int LOADED = 2 * HALF_STEPS;
    Sums min_total;
    if (HAS_SUB_MINS)
        load_activations(down, RUNS, true);
    else if (HAS_MIN != 0)
        LOAD_BY_ROW(min_total, row_sums, line);
    [[unroll]] for (int across = 0; across < ACROSS; across++) {
        Sums term = Sums(totals[down * ACROSS + across]);
        if (HAS_SUB_MINS) {
            Totals high = add_steps(Totals(0), across, HALF_STEPS, HALF_STEPS, LOADED);
            min_total = Sums(add_steps(high * 256, across, 0, HALF_STEPS, LOADED));
        }
        if (BYTE_ZERO < 0) // integers under 2^24, so this is exact
            term += min_total * float(-BYTE_ZERO);
        [[unroll]] for (int e = 0; e < term.length(); e++) {
            float scaled = own_scales[across][e] * term[e];
            term[e] = HAS_MIN != 0 ? fma(-own_mins[across][e], min_total[e], scaled) : scaled;
        }
        terms[across] = term;
    }
}

// Puts a piece where the weights were, a row to each `stride` words.
#define STORE_PIECE(matrix, at, stride) coopMatStore(matrix, words, (at) + across * MATRIX_M, stride, BY_COLUMNS)

// The thread's four outputs, from a stored row of 32.
vec4 stored_outputs(int at)
{
    at += LANE;
    return uintBitsToFloat(uvec4(words[at], words[at + TEAM], words[at + 2 * TEAM], words[at + 3 * TEAM]));
}
