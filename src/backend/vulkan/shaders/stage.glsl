// Brings the operands of a coded product into shared memory, for SLOTS panels' worth of outputs.
// The kernel defines SLOTS_ARE_BLOCKS: whether its slots hold successive blocks of one panel, or different panels.
//
// Codes come a chunk of 64 columns at a time. Scales, sub-scales and sums come once for each stretch, which is a block
// or a chunk, whichever is longer. Fetching uses nothing that it loads, unless the form is compact, so later chunks
// are in flight while this one is multiplied.

const bool HAS_SUBS = GROUP != BLOCK, HAS_SUB_MINS = HAS_SUBS && HAS_MIN != 0;
const int RUNS = STAGED_CHUNK / 32, HALVES = 2 * RUNS, CHUNK_GROUPS = STAGED_CHUNK / GROUP;
const int STRETCH_CHUNKS = HAS_SUBS ? BLOCK / STAGED_CHUNK : 1, SCALED_RUNS = BLOCK == 32 ? RUNS : 1;
const int SLOTS = STAGED_SLOTS, AHEAD = SLOTS_ARE_BLOCKS ? STRETCH_CHUNKS : 1; // chunks in flight
const int ROWS = SLOTS_ARE_BLOCKS ? SLOTS * THREAD_ROWS : THREAD_ROWS, OUTPUT_COUNT = SLOTS * PANEL;

// In words. A matrix may be 32 columns deep, so where a run's halves are summed apart, its activations are "parted"
// by 16 zeros. After its chunk, a row has one more parted run for the mins: the low bytes of the block's 16 sums, and
// their high bytes. An output has its 16 sub-mins there. An odd multiple of 4 words spreads lines over the banks.
const int RUN_WORDS = 8, PARTED_WORDS = 12, ROW_RUN_WORDS = GROUP == 16 ? PARTED_WORDS : RUN_WORDS;
const int ROW_STRIDE = RUNS * ROW_RUN_WORDS + (HAS_SUB_MINS ? PARTED_WORDS : 0) | 4;
const int OUTPUT_STRIDE = RUNS * RUN_WORDS + 4, ROWS_AT = OUTPUT_COUNT * OUTPUT_STRIDE;

shared uint words[ROWS_AT + ROWS * ROW_STRIDE];
shared int subs[STRETCH_CHUNKS * OUTPUT_COUNT]; // a byte for each of a chunk's groups
shared float row_scales[SCALED_RUNS * ROWS], row_sums[SCALED_RUNS * ROWS];
shared float scales[SCALED_RUNS * OUTPUT_COUNT], mins[SCALED_RUNS * OUTPUT_COUNT];

// Where slots are blocks, each subgroup stages its own and need not wait for the others.
const int CREW = SLOTS_ARE_BLOCKS ? THREADS / SLOTS : THREADS, CREW_SLOTS = SLOTS_ARE_BLOCKS ? 1 : SLOTS;
#define CREW_SLOT (SLOTS_ARE_BLOCKS ? int(gl_SubgroupID) : 0)
#define MEMBER (SLOTS_ARE_BLOCKS ? gl_SubgroupInvocationID : gl_LocalInvocationIndex)

// A thread takes half a run of a row, and a team half a run of a slot. Of a stretch, they take one chunk's share.
const int ROW_ITEMS = THREAD_ROWS * HALVES, OWN_ROW_ITEMS = (ROW_ITEMS + CREW - 1) / CREW;
const int SLOT_ITEMS = CREW_SLOTS * HALVES * TEAM, OWN_SLOT_ITEMS = (SLOT_ITEMS + CREW - 1) / CREW;
const int LOW_LINES = IS_COMPACT || CODE_BITS == 8 ? 4 : CODE_BITS == 2 ? 1 : 2;
#define ITEM(i) (MEMBER + (i)*CREW)
#define EXISTS(i, count) (((i) + 1) * CREW <= (count) || ITEM(i) < (count))
#define ITEM_ROW(i) (CREW_SLOT * THREAD_ROWS + int(ITEM(i) / HALVES))
#define ROW_SHARE int(MEMBER % HALVES)
#define ITEM_SLOT(i) (CREW_SLOT + int(ITEM(i) / (HALVES * TEAM)))
#define SLOT_SHARE(i) int(ITEM(i) / TEAM % HALVES)

uint64_t row_sources[OWN_ROW_ITEMS], slot_sources[OWN_SLOT_ITEMS];

uvec4 activations[AHEAD * OWN_ROW_ITEMS];
struct fetched_codes {
    uvec4 low[4], high; // lines. A compact form's are the finished bytes
} codes[AHEAD * OWN_SLOT_ITEMS];
struct fetched_tails {
    uvec2 sums[RUNS];
    float scales[RUNS];
} tails[OWN_ROW_ITEMS];
struct fetched_header {
    uvec2 scales[RUNS], mins[RUNS];
    sub_lines subs;
} headers[OWN_SLOT_ITEMS];

int stretch_count()
{
    return args.columns / (STRETCH_CHUNKS * STAGED_CHUNK);
}

uint64_t records_of(int i, int stretch)
{
    return plus(row_sources[i], stretch * (STRETCH_CHUNKS * RUNS * RUN_RECORD_BYTES));
}

uint64_t block_of(int i, int stretch)
{
    return plus(slot_sources[i], stretch * (SCALED_RUNS * BLOCK_BYTES));
}

void fetch_chunk(int stretch, int chunk)
{
    [[unroll]] for (int i = 0; i < OWN_ROW_ITEMS; i++) {
        uint64_t first = plus(records_of(i, stretch), ROW_SHARE / 2 * RUN_RECORD_BYTES + ROW_SHARE % 2 * 16);
        activations[chunk % AHEAD * OWN_ROW_ITEMS + i] = Words4(first).at[chunk * RUNS * RUN_RECORD_BYTES / 16];
    }
    [[unroll]] for (int i = 0; i < OWN_SLOT_ITEMS; i++) {
        int run = BLOCK == 32 ? 0 : SLOT_SHARE(i) / 2, quad = SLOT_SHARE(i) % 2 * 4;
        int at = chunk % AHEAD * OWN_SLOT_ITEMS + i, line = chunk * RUNS * RUN_LINES;
        uint64_t block = plus(block_of(i, stretch), BLOCK == 32 ? SLOT_SHARE(i) / 2 * BLOCK_BYTES : 0);
        uint64_t low = plus(block, (run * RUN_LINES + low_line(quad)) * TEAM * 16);
        uint64_t high = plus(block, (run * RUN_LINES + high_line(quad)) * TEAM * 16);
        [[unroll]] for (int k = 0; k < LOW_LINES; k++)
            codes[at].low[k] = IS_COMPACT ? load_quad(block, chunk * RUNS + run, quad + k, LANE)
                                          : line_at(low, CODES_OFFSET, line + k, LANE);
        if (CODE_BITS == 5 || CODE_BITS == 6)
            codes[at].high = line_at(high, CODES_OFFSET, line, LANE);
    }
}

void fetch_stretch(int stretch)
{
    [[unroll]] for (int i = 0; i < OWN_ROW_ITEMS; i++) {
        uint64_t records = plus(records_of(i, stretch), ROW_SHARE % STRETCH_CHUNKS * RUNS * RUN_RECORD_BYTES);
        [[unroll]] for (int run = 0; run < RUNS; run++) {
            tails[i].sums[run] = Words2(records).at[run * RUN_RECORD_BYTES / 8 + 4];
            tails[i].scales[run] = Floats(records_of(i, stretch)).at[run * RUN_RECORD_BYTES / 4 + 10];
        }
    }
    [[unroll]] for (int i = 0; i < OWN_SLOT_ITEMS; i++) {
        headers[i].subs = load_subs(block_of(i, stretch), SLOT_SHARE(i) * CHUNK_GROUPS, LANE);
        [[unroll]] for (int run = 0; run < SCALED_RUNS; run++) {
            headers[i].scales[run] = Words2(plus(block_of(i, stretch), run * BLOCK_BYTES)).at[LANE];
            if (HAS_MIN != 0)
                headers[i].mins[run] = Words2(plus(block_of(i, stretch), run * BLOCK_BYTES)).at[TEAM + LANE];
        }
    }
}

void start_staging(tile own, int first_panel)
{
    [[unroll]] for (int i = 0; i < OWN_ROW_ITEMS; i++)
        row_sources[i] = input_of(own, int(ITEM(i) / HALVES));
    [[unroll]] for (int i = 0; i < OWN_SLOT_ITEMS; i++)
        slot_sources[i] = panel_at(own, min(first_panel + (SLOTS_ARE_BLOCKS ? 0 : ITEM_SLOT(i)), args.panel_count - 1));
    load_tables(args.grid);
    [[unroll]] for (int i = 0; i < OWN_ROW_ITEMS; i++)
        [[unroll]] for (int run = GROUP == 16 ? 0 : RUNS; run < RUNS + (HAS_SUB_MINS ? 1 : 0); run++)
            if (EXISTS(i, ROW_ITEMS))
                words[ROWS_AT + ITEM_ROW(i) * ROW_STRIDE + run * ROW_RUN_WORDS + 4 + ROW_SHARE] = 0;
}

// A thread's four outputs lie a team apart, so that a team writes to all the banks.
int output_place(int i, int k)
{
    return ITEM_SLOT(i) * PANEL + k * TEAM + LANE;
}

// Of one of a chunk's halves in its row, in fours of words.
int row_place(int index)
{
    return GROUP == 16 ? index + (index + 1 >> 1) : index;
}

// Counted in fours, the compiler sees that this can be one store.
void store_half(int four_words, uvec4 bytes)
{
    [[unroll]] for (int k = 0; k < 4; k++)
        words[4 * four_words + k] = bytes[k];
}

void stage_codes(int i, fetched_codes lines)
{
    uvec4 quads[4], high = lines.high >> (CODE_BITS == 5 ? SLOT_SHARE(i) % 2 * 4 : 0);
    [[unroll]] for (int k = 0; k < 4; k++) {
        quads[k] = IS_COMPACT ? lines.low[k] : quad_bytes(lines.low[low_line(k)], high, k);
        if (BYTE_ZERO > 0)
            quads[k] = (quads[k] + (128 - BYTE_ZERO) * EACH_BYTE) ^ 128 * EACH_BYTE;
    }
    [[unroll]] for (int k = 0; k < 4; k++)
        store_half(output_place(i, k) * (OUTPUT_STRIDE / 4) + SLOT_SHARE(i),
                   uvec4(quads[0][k], quads[1][k], quads[2][k], quads[3][k]));
}

void stage_tails(int i)
{
    int at = ROWS_AT + ITEM_ROW(i) * ROW_STRIDE + RUNS * ROW_RUN_WORDS + ROW_SHARE;
    ivec4 sums = ivec4(tails[i].sums[0], tails[i].sums[1]);
    if (HAS_SUB_MINS)
        words[at] = pack_bytes(sums), words[at + RUN_WORDS] = pack_bytes(sums + 128 >> 8);
    ivec2 run_sums = sums.xz + sums.yw;
    [[unroll]] for (int run = 0; ROW_SHARE == 0 && run < SCALED_RUNS; run++) {
        row_scales[run * ROWS + ITEM_ROW(i)] = tails[i].scales[run];
        if (HAS_MIN != 0 && !HAS_SUBS)
            row_sums[run * ROWS + ITEM_ROW(i)] = float(BLOCK == 32 ? run_sums[run] : run_sums.x + run_sums.y);
    }
}

void stage_header(int i, int stretch)
{
    ivec4 sub_bytes = ivec4(0), min_bytes = ivec4(0);
    [[unroll]] for (int g = 0; HAS_SUBS && g < CHUNK_GROUPS; g++) {
        int group = SLOT_SHARE(i) * CHUNK_GROUPS + g;
        sub_lines lines = HAS_GRID ? load_subs(block_of(i, stretch), group, LANE) : headers[i].subs;
        sub_bytes |= (sub_scales(lines, group) & 0xff) << 8 * g;
        min_bytes |= sub_mins(lines, group) * (GROUP == 16 ? 1 : 0x101) << g * GROUP / 2;
    }
    [[unroll]] for (int k = 0; HAS_SUBS && k < 4; k++) {
        subs[SLOT_SHARE(i) * OUTPUT_COUNT + output_place(i, k)] = sub_bytes[k];
        if (HAS_MIN != 0)
            words[output_place(i, k) * OUTPUT_STRIDE + RUNS * RUN_WORDS + SLOT_SHARE(i)] = min_bytes[k];
    }
    [[unroll]] for (int run = 0; SLOT_SHARE(i) == 0 && run < SCALED_RUNS; run++) {
        vec4 own_scales = widen_halves(headers[i].scales[run]), own_mins = widen_halves(headers[i].mins[run]);
        [[unroll]] for (int k = 0; k < 4; k++) {
            scales[run * OUTPUT_COUNT + output_place(i, k)] = own_scales[k];
            if (HAS_MIN != 0)
                mins[run * OUTPUT_COUNT + output_place(i, k)] = own_mins[k];
        }
    }
}

// The first chunk brings the stretch's scales and sums.
void stage_chunk(int stretch, int chunk)
{
    [[unroll]] for (int i = 0; i < OWN_ROW_ITEMS; i++) {
        if (EXISTS(i, ROW_ITEMS))
            store_half(ROWS_AT / 4 + ITEM_ROW(i) * (ROW_STRIDE / 4) + row_place(ROW_SHARE),
                       activations[chunk % AHEAD * OWN_ROW_ITEMS + i]);
        if (EXISTS(i, ROW_ITEMS) && chunk == 0)
            stage_tails(i);
    }
    [[unroll]] for (int i = 0; i < OWN_SLOT_ITEMS; i++) {
        if (EXISTS(i, SLOT_ITEMS))
            stage_codes(i, codes[chunk % AHEAD * OWN_SLOT_ITEMS + i]);
        if (EXISTS(i, SLOT_ITEMS) && chunk == 0)
            stage_header(i, stretch);
    }
}

// For a whole workgroup. What comes next is in flight while this chunk is multiplied.
void stage_and_fetch(int stretch, int chunk)
{
    barrier();
    stage_chunk(stretch, chunk);
    int next = chunk + 1 < STRETCH_CHUNKS ? stretch : min(stretch + 1, stretch_count() - 1);
    fetch_chunk(next, (chunk + 1) % STRETCH_CHUNKS);
    if (chunk + 1 == STRETCH_CHUNKS)
        fetch_stretch(next);
    barrier();
}

void take_chunk(int stretch, int chunk);

// Written out, since a compiler may decline to unroll a loop with barriers, and then keeps arrays in memory.
void take_chunks(int stretch)
{
    if (HAS_SUBS && UNROLL > 1)
        take_chunk(stretch, 0), take_chunk(stretch, 1), take_chunk(stretch, 2), take_chunk(stretch, 3);
    else
        [[dont_unroll]] for (int chunk = 0; chunk < STRETCH_CHUNKS; chunk++)
            take_chunk(stretch, chunk);
}
