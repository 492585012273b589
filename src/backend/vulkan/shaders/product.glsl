// One block's terms for a thread's rows, in the two product kernels that stage nothing.
//
// A row's sum takes its blocks in ascending order, as sum = fma(term, the activations' scale, sum). The kernels differ
// only in which thread makes a term, so they give the same bits.
#include "dot.glsl"
#include "panels.glsl"
#include "tiles.glsl"

uint64_t inputs[THREAD_ROWS];

void find_inputs(tile own)
{
    [[unroll]] for (int i = 0; i < THREAD_ROWS; i++)
        inputs[i] = input_of(own, i);
}

vec4 terms[THREAD_ROWS];
float term_scales[THREAD_ROWS];

// Columns that are summed under one sub-scale. They are one or both halves of a run record.
const int STRETCH = GROUP < RUN ? GROUP : RUN;

int stretch_sum(uint64_t record, int first_half)
{
    if (STRETCH == 16)
        return Ints(record).at[8 + first_half];
    ivec2 sums = ivec2(Words2(record).at[4]);
    return sums.x + sums.y;
}

// SLICES teams of one subgroup may share a block's runs, since integers can be summed in any order.
const int SLICE_RUNS = BLOCK / RUN / SLICES;

ivec4 sum_slices(ivec4 x)
{
    [[unroll]] for (int distance = TEAM; distance < SLICES * TEAM; distance *= 2)
        x += subgroupShuffleXor(x, distance);
    return x;
}

void coded_terms(uint64_t panel, int index)
{
    uint64_t block = plus(panel, index * BLOCK_BYTES);
    int first_record = index * BLOCK / 32 * RUN_RECORD_BYTES, first_half = BLOCK == 16 ? index & 1 : 0;
    int slice_run = THREAD / TEAM % SLICES * SLICE_RUNS;
    vec4 scales, mins;
    if (SLICES > 1) // with little else to do, a thread should wait for memory only once
        scales = block_scales(block, LANE), mins = block_mins(block, LANE);
    ivec4 totals[THREAD_ROWS];
    [[unroll]] for (int i = 0; i < THREAD_ROWS; i++)
        totals[i] = ivec4(0);
    [[dont_unroll]] for (int done = 0; done < SLICE_RUNS; done += UNROLL) {
        int first_run = slice_run + done;
        uvec4 lines[UNROLL * RUN_LINES];
        [[unroll]] for (int line = 0; line < (IS_COMPACT ? 0 : UNROLL * RUN_LINES); line++)
            lines[line] = line_at(block, CODES_OFFSET, first_run * RUN_LINES + line, LANE);
        [[unroll]] for (int column = 0; column < UNROLL * RUN; column += STRETCH) {
            int run = column / RUN, own_half = first_half + column % RUN / 16;
            uvec4 weights[STRETCH / 4];
            [[unroll]] for (int k = 0; k < STRETCH / 4; k++) {
                int quad = column % RUN / 4 + k;
                int first = run * RUN_LINES;
                if (IS_COMPACT)
                    weights[k] = load_quad(block, first_run + run, quad, LANE);
                else
                    weights[k] = quad_bytes(lines[first + low_line(quad)], lines[first + high_line(quad)], quad);
            }
            int group = int(uint(first_run * RUN + column) / GROUP);
            ivec4 subs = sub_scales(load_subs(block, group, LANE), group);
            [[unroll]] for (int i = 0; i < THREAD_ROWS; i++) {
                uint64_t record = plus(inputs[i], first_record + first_run * RUN_RECORD_BYTES) + run * RUN_RECORD_BYTES;
                ivec4 dots = ivec4(BYTE_ZERO != 0 ? -BYTE_ZERO * stretch_sum(record, own_half) : 0);
                [[unroll]] for (int h = 0; h < STRETCH / 16; h++) {
                    uvec4 x = Words4(record).at[own_half + h];
                    [[unroll]] for (int k = 0; k < 4; k++) {
                        uvec4 w = weights[4 * h + k];
                        dots += ivec4(dot_bytes(w.x, x[k]), dot_bytes(w.y, x[k]), dot_bytes(w.z, x[k]),
                                      dot_bytes(w.w, x[k]));
                    }
                }
                totals[i] += subs * dots;
            }
        }
    }
    if (SLICES == 1)
        scales = block_scales(block, LANE), mins = block_mins(block, LANE);
    [[unroll]] for (int i = 0; i < THREAD_ROWS; i++) {
        terms[i] = scales * vec4(sum_slices(totals[i]));
        term_scales[i] = Floats(plus(inputs[i], first_record)).at[10 + first_half];
        totals[i] = ivec4(0);
    }
    if (HAS_MIN == 0)
        return;
    [[unroll]] for (int column = 0; column < SLICE_RUNS * RUN; column += STRETCH) {
        int group = int(uint(slice_run * RUN + column) / GROUP);
        ivec4 subs = sub_mins(load_subs(block, group, LANE), group);
        [[unroll]] for (int i = 0; i < THREAD_ROWS; i++) {
            uint64_t records = plus(inputs[i], first_record + slice_run * RUN_RECORD_BYTES);
            totals[i] += subs * stretch_sum(records + column / 32 * RUN_RECORD_BYTES, column % 32 / 16);
        }
    }
    [[unroll]] for (int i = 0; i < THREAD_ROWS; i++)
        terms[i] = fma(-mins, vec4(sum_slices(totals[i])), terms[i]);
}

// Here UNROLL counts quads.
void float_terms(uint64_t panel, int index)
{
    [[unroll]] for (int i = 0; i < THREAD_ROWS; i++)
        terms[i] = vec4(0), term_scales[i] = 1.0;
    int end = min((index + 1) * BLOCK, args.columns);
    [[dont_unroll]] for (int first = index * BLOCK; first < end; first += 4 * UNROLL) {
        vec4 weights[4 * UNROLL];
        [[unroll]] for (int k = 0; k < 4 * UNROLL; k++)
            weights[k] = float_column(panel, first, k, LANE);
        [[unroll]] for (int i = 0; i < THREAD_ROWS; i++) {
            [[unroll]] for (int quad = 0; quad < UNROLL; quad++) {
                vec4 x = Vec4s(plus(inputs[i], first * 4)).at[quad];
                [[unroll]] for (int k = 0; k < 4; k++)
                    terms[i] = fma(weights[4 * quad + k], vec4(x[k]), terms[i]);
            }
        }
    }
}

int block_count()
{
    return (args.columns + BLOCK - 1) / BLOCK;
}

void make_terms(uint64_t panel, int block)
{
    if (CODED)
        coded_terms(panel, block);
    else
        float_terms(panel, block);
}
