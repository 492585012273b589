// A pool's share of a page, and how a row's keys are cut into splits.
//
// For each head there are keys as [8 columns][token], so that a thread can own a token; values as [token][column], so
// that it can own columns; and with fewer than 16 bits, a scale for each key and each value. A latent pool has
// only the keys.

const int KEY_BYTES = PAGE_TOKENS * KEY_SIZE * KV_BITS / 8;
const int SIDES = IS_LATENT != 0 ? 1 : 2;
const int HEAD_BYTES = SIDES * (KEY_BYTES + (KV_BITS < 16 ? PAGE_TOKENS * 4 : 0));
const int PARTIAL_FLOATS = PARTIAL_HEADER + VALUE_SIZE;
const int PARTIAL_SLOTS = MODE == ATTEND_SPLIT ? MAX_SPLITS : 1;

uint64_t page_head(paged_keys keys, row_entry row, int page, int head)
{
    return plus(Addresses(keys.table == 0 ? row.pages[0] : row.pages[1]).at[page], keys.offset + head * HEAD_BYTES);
}

// With 4 bits, that of the word which holds the element.
int element_offset(int index)
{
    return KV_BITS == 4 ? (index >> 3) * 4 : index * (KV_BITS / 8);
}

int key_offset(int token, int column)
{
    return element_offset((column >> 3) * PAGE_TOKENS * 8 + token * 8 + (column & 7));
}

int value_offset(int token, int column)
{
    return IS_LATENT != 0 ? key_offset(token, column) : KEY_BYTES + element_offset(token * KEY_SIZE + column);
}

int scale_offset(int token, bool of_value)
{
    return SIDES * KEY_BYTES + ((of_value && IS_LATENT == 0 ? PAGE_TOKENS : 0) + token) * 4;
}

// In sparse attention, a row's keys are counted as if its chosen groups and its unfinished one were all there is.
const bool SPARSE = KEY_GROUP != 0;
const int GROUP_KEYS = SPARSE ? KEY_GROUP : 1;

row_entry attending_row(paged_keys keys, int index)
{
    row_entry row = Rows(keys.rows).at[index];
    if (SPARSE)
        row.position -= max((row.position + 1) / GROUP_KEYS - CHOSEN_GROUPS, 0) * GROUP_KEYS;
    return row;
}

// These follow from the row's page alone, so that no sum depends on the other rows of the step.
struct splits {
    int first_page, pages, count;
};

splits splits_of(paged_keys keys, row_entry row)
{
    int oldest = row.position / PAGE_TOKENS * PAGE_TOKENS + 1 - keys.window;
    int first = keys.window != 0 && oldest > 0 ? oldest / PAGE_TOKENS : 0;
    int end = (keys.whole_span != 0 ? row.position + row.left - 1 : row.position) / PAGE_TOKENS + 1;
    int pages = (end - first + MAX_SPLITS - 1) / MAX_SPLITS;
    return splits(first, pages, (end - first + pages - 1) / pages);
}

// A softmax over some keys: the sum of exp(score - highest), and four columns of the values weighted likewise.
struct partial {
    float highest, total;
    vec4 values;
};

// Finite, so that a split which a window hides still has a softmax, which then merges to nothing.
const float HIDDEN = -1e30;

float fade(float score, float highest)
{
    return score == highest ? 1.0 : score - highest < -80.0 ? 0.0 : exp(score - highest);
}

partial merge(partial sum, partial next)
{
    float highest = max(sum.highest, next.highest), old = fade(sum.highest, highest), own = fade(next.highest, highest);
    return partial(highest, fma(next.total, own, sum.total * old), fma(next.values, vec4(own), sum.values * old));
}

uint64_t partial_at(uint64_t partials, int row, int head, int split)
{
    return plus(partials, ((row * HEADS + head) * PARTIAL_SLOTS + split) * PARTIAL_FLOATS * 4);
}
