/* The chat page's files, which the build copies from page/ into the program. */
#pragma once

#include <stddef.h>

struct page_file {
    const char *name;
    const unsigned char *bytes;
    size_t size;
};

/* Ends with an entry that has no name. */
extern const struct page_file page_files[];
