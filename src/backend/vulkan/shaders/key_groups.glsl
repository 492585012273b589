// An indexer's share of a page: float16 keys as [token][column], and then the RoPE positions of each group's first row.
// A group's last token holds the key of the whole group, and the others their own as they came. So nothing is rewound.

ARGUMENTS(select_args);

uint64_t indexer_page(row_entry row, int position)
{
    return plus(Addresses(row.pages[0]).at[position / PAGE_TOKENS], args.keys.offset);
}

uint64_t key_at(row_entry row, int position)
{
    return plus(indexer_page(row, position), position % PAGE_TOKENS * KEY_SIZE * 2);
}

uint64_t group_positions_at(row_entry row)
{
    int group = row.position % PAGE_TOKENS / KEY_GROUP;
    return plus(indexer_page(row, row.position), PAGE_TOKENS * KEY_SIZE * 2 + group * 16);
}

// The whole groups among which a row chooses, or 0 if it sees them all.
int candidates_of(row_entry row)
{
    int whole = (row.position + 1) / KEY_GROUP;
    return row.left != 0 && whole > CHOSEN_GROUPS ? whole : 0;
}
