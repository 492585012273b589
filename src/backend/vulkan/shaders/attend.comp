#version 450
// Attention for a few queries of one key head, a page at a time. Each split has a running softmax of its own.
//
// A tile is a span's rows between two multiples of `tile_rows` positions, so it lies in one page. Its first row's
// workgroups take it, a chunk of its queries each, and those of its other rows leave at once.
#include "common.glsl"
#include "nibbles.glsl"
#include "pages.glsl"

ARGUMENTS(attend_args);

const int GROUP = HEADS / KV_HEADS;
// For scores a thread has one key and some of the queries. For values it has four columns and some of the queries.
const int SCORE_SETS = THREADS / PAGE_TOKENS;
const int SCORED = (QUERIES + SCORE_SETS - 1) / SCORE_SETS;
const int VALUE_SETS = THREADS / (VALUE_SIZE / 4);
const int SUMMED = (QUERIES + VALUE_SETS - 1) / VALUE_SETS;
const int KEY_LOADS = KEY_SIZE % 64 == 0 ? 8 : 1, VALUE_LOADS = 16; // in flight together

shared vec4 queries[QUERIES * KEY_SIZE / 4];
shared float weights[QUERIES * PAGE_TOKENS]; // scores, and then their exponentials
shared vec4 softmaxes[QUERIES]; // the highest score, the total, and what the last page made the rest fade by

int first_row, first_query, query_count, kv_head;

int row_of(int query)
{
    return (first_query + query) / GROUP;
}

int head_of(int query)
{
    return kv_head * GROUP + (first_query + query) % GROUP;
}

// The position after the last that a row sees.
int keys_end(int index)
{
    row_entry row = attending_row(args.keys, index);
    return row.position + (args.keys.whole_span != 0 ? row.left : args.keys.window != 0 ? 1 + row.ahead : 1);
}

// In sparse attention a tile is one row, and a "page" is 64 of its keys, from wherever they lie.
shared uint64_t gathered_pages[SPARSE ? PAGE_TOKENS : 1];
shared int gathered_tokens[SPARSE ? PAGE_TOKENS : 1];

void gather_page(int index)
{
    row_entry row = Rows(args.keys.rows).at[first_row];
    int key = min(index * PAGE_TOKENS + THREAD, keys_end(first_row) - 1), group = key / GROUP_KEYS;
    int whole = (row.position + 1) / GROUP_KEYS;
    if (whole > CHOSEN_GROUPS)
        group = group < CHOSEN_GROUPS ? Ints(args.chosen.at).at[first_row * args.chosen.stride + group] : whole;
    int position = group * GROUP_KEYS + key % GROUP_KEYS;
    gathered_pages[THREAD] = page_head(args.keys, row, position / PAGE_TOKENS, kv_head);
    gathered_tokens[THREAD] = position % PAGE_TOKENS;
}

uint64_t page_of(uint64_t page, int token)
{
    return SPARSE ? gathered_pages[token] : page;
}

int token_in_page(int token)
{
    return SPARSE ? gathered_tokens[token] : token;
}

float scale_of(uint64_t page, int token, bool of_value)
{
    return KV_BITS < 16 ? Floats(plus(page_of(page, token), scale_offset(token_in_page(token), of_value))).at[0] : 1.0;
}

// Four columns, from their one or two words.
vec4 widen(uvec2 words, int column)
{
    if (KV_BITS == 4)
        return widen_nibbles(words.x, column);
    return KV_BITS == 8 ? vec4(signed_bytes(words.x)) : widen_halves(words);
}

// Eight columns, as two such pairs.
uvec4 load_keys(uint64_t keys, int index)
{
    if (KV_BITS == 4)
        return uvec4(Ints(keys).at[index]);
    return KV_BITS == 8 ? Words2(keys).at[index].xxyy : Words4(keys).at[index];
}

void score_page(uint64_t page)
{
    int token = THREAD % PAGE_TOKENS, first = THREAD / PAGE_TOKENS * SCORED;
    if (first >= query_count)
        return;
    vec4 sums[SCORED];
    [[unroll]] for (int q = 0; q < SCORED; q++)
        sums[q] = vec4(0);
    [[dont_unroll]] for (int column = 0; column < KEY_SIZE; column += 8 * KEY_LOADS) {
        uint64_t keys = plus(page_of(page, token), key_offset(token_in_page(token), column));
        uvec4 words[KEY_LOADS];
        [[unroll]] for (int k = 0; k < KEY_LOADS; k++)
            words[k] = load_keys(keys, k * PAGE_TOKENS);
        [[unroll]] for (int k = 0; k < KEY_LOADS; k++) {
            vec4 low = widen(words[k].xy, 0), high = widen(words[k].zw, 4);
            [[unroll]] for (int q = 0; q < SCORED; q++) {
                int at = (first + q) * (KEY_SIZE / 4) + (column >> 2) + 2 * k;
                sums[q] = fma(queries[at + 1], high, fma(queries[at], low, sums[q]));
            }
        }
    }
    float scale = scale_of(page, token, false);
    [[unroll]] for (int q = 0; q < SCORED; q++)
        weights[(first + q) * PAGE_TOKENS + token] = sum_of(sums[q]) * scale;
}

// A team takes a query, which sees the page's tokens from `first` to `end`. The others may hold anything.
void weigh_page(uint64_t page, int first, int end, bool starts_split)
{
    int query = THREAD / TEAM;
    vec2 old = starts_split ? vec2(HIDDEN, 0) : softmaxes[query].xy;
    float highest = old.x, total = 0.0;
    [[unroll]] for (int i = 0; i < PAGE_TOKENS / TEAM; i++) {
        int token = i * TEAM + LANE;
        highest = token >= first && token < end ? max(highest, weights[query * PAGE_TOKENS + token]) : highest;
    }
    highest = team_highest(highest);
    [[unroll]] for (int i = 0; i < PAGE_TOKENS / TEAM; i++) {
        int token = i * TEAM + LANE;
        bool seen = token >= first && token < end;
        float weight = seen ? fade(weights[query * PAGE_TOKENS + token], highest) : 0.0;
        total += weight;
        if (KV_BITS < 16 && seen)
            weight *= scale_of(page, token, true);
        weights[query * PAGE_TOKENS + token] = weight;
    }
    float faded = fade(old.x, highest);
    total = fma(old.y, faded, team_sum(total));
    if (LANE == 0)
        softmaxes[query] = vec4(highest, total, faded, 0);
}

vec4 sums[SUMMED];

void sum_page(uint64_t page, int tokens, int first, int column)
{
    [[unroll]] for (int q = 0; q < SUMMED; q++)
        sums[q] *= softmaxes[min(first + q, QUERIES - 1)].z;
    [[dont_unroll]] for (int token = 0; token < tokens; token += VALUE_LOADS) {
        uvec2 words[VALUE_LOADS];
        [[unroll]] for (int k = 0; k < VALUE_LOADS; k++) {
            uint64_t place = plus(page, value_offset(token, column)) + (value_offset(k, 0) - value_offset(0, 0));
            if (SPARSE)
                place = plus(gathered_pages[token + k], value_offset(gathered_tokens[token + k], column));
            words[k] = KV_BITS < 16 ? uvec2(Ints(place).at[0]) : Words2(place).at[0];
        }
        [[unroll]] for (int k = 0; k < VALUE_LOADS; k++) {
            vec4 value = widen(token + k < tokens ? words[k] : uvec2(0), column);
            [[unroll]] for (int q = 0; q < SUMMED; q++)
                sums[q] = fma(value, vec4(weights[min(first + q, QUERIES - 1) * PAGE_TOKENS + token + k]), sums[q]);
        }
    }
}

void main()
{
    first_row = args.first_row + GROUP_ID.z;
    row_entry row = attending_row(args.keys, first_row);
    if (row.left == 0 || (row.before != 0 && row.position % args.tile_rows != 0))
        return;
    int rows = min(args.tile_rows - row.position % args.tile_rows, row.left);
    kv_head = GROUP_ID.y / args.chunks, first_query = GROUP_ID.y % args.chunks * QUERIES;
    query_count = min(rows * GROUP - first_query, QUERIES);
    splits cut = splits_of(args.keys, row);
    if (query_count <= 0 || GROUP_ID.x >= cut.count)
        return;
    load_levels();
    for (int i = THREAD; i < query_count * (KEY_SIZE / 4); i += THREADS) {
        int query = i / (KEY_SIZE / 4);
        queries[i] = get(args.queries,
                         ((first_row + row_of(query)) * HEADS + head_of(query)) * KEY_SIZE + i % (KEY_SIZE / 4) * 4);
    }

    int own_row = first_row + min(row_of(THREAD / TEAM), rows - 1), tile_end = keys_end(first_row + rows - 1);
    int first_seen = args.keys.window != 0 ? row.position + own_row - first_row + 1 - args.keys.window : 0,
        end_seen = keys_end(own_row);
    int first = THREAD / (VALUE_SIZE / 4) * SUMMED, column = THREAD % (VALUE_SIZE / 4) * 4;
    bool has_sums = THREAD < VALUE_SETS * (VALUE_SIZE / 4) && first < query_count;
    partial merged[SUMMED];
    for (int split = GROUP_ID.x; split < (MODE == ATTEND_SPLIT ? GROUP_ID.x + 1 : cut.count); split++) {
        // The last split also takes what rows see ahead. A page that a row does not see changes none of its bits.
        int first_page = cut.first_page + split * cut.pages;
        int end_page = split + 1 < cut.count ? first_page + cut.pages : (tile_end + PAGE_TOKENS - 1) / PAGE_TOKENS;
        [[unroll]] for (int q = 0; q < SUMMED; q++)
            sums[q] = vec4(0);
        for (int index = first_page; index < end_page; index++) {
            uint64_t page = page_head(args.keys, row, index, kv_head);
            barrier();
            if (SPARSE) {
                if (THREAD < PAGE_TOKENS)
                    gather_page(index);
                barrier();
            }
            score_page(page);
            barrier();
            if (THREAD / TEAM < query_count)
                weigh_page(page, first_seen - index * PAGE_TOKENS, end_seen - index * PAGE_TOKENS, index == first_page);
            barrier();
            if (has_sums)
                sum_page(page, min(tile_end - index * PAGE_TOKENS, PAGE_TOKENS), first, column);
        }
        [[unroll]] for (int q = 0; q < SUMMED; q++) {
            vec4 softmax = softmaxes[min(first + q, QUERIES - 1)];
            partial own = partial(softmax.x, softmax.y, sums[q]);
            if (split == GROUP_ID.x)
                merged[q] = own;
            else
                merged[q] = merge(merged[q], own);
        }
    }
    [[unroll]] for (int q = 0; q < SUMMED; q++) {
        if (has_sums && first + q < query_count) {
            uint64_t place = partial_at(args.partials, first_row + row_of(first + q), head_of(first + q), GROUP_ID.x);
            put(place, PARTIAL_HEADER + column, merged[q].values);
            if (column == 0)
                put(place, 0, vec4(merged[q].highest, merged[q].total, 0, 0));
        }
    }
}
