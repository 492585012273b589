/* Reading files. Every error names the path. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

struct mapped_file {
    const uint8_t *data;
    size_t size;
    int64_t modified_ns;
    uint64_t stamp; /* differs between files, and after any change to this one */
};

static inline const char *file_name_in(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool file_exists(const char *path);
bool file_is_directory(const char *path);

/* Makes the folder and any that are missing above it, with these permissions. */
bool file_make_folders(const char *path, unsigned mode, struct error *err);

/* A missing file is ERROR_NOT_FOUND. */
bool file_map(const char *path, struct mapped_file *file, struct error *err);
void file_unmap(struct mapped_file *file);

/* Takes part of a mapped file out of the process's resident memory. It stays readable. */
void file_release_pages(const void *data, size_t size);

/* Starts reading part of a mapped file from the disk, and does not wait for it. */
void file_prefetch(const void *data, size_t size);

/* Appends the file to `text`, less a UTF-8 byte-order mark and with CRLF as LF. UTF-16 is refused. */
bool file_read_text(const char *path, struct buffer *text, struct error *err);
/* The same for a file's bytes that came some other way, such as through a pipe. */
bool file_decode_text(struct str bytes, const char *name, struct buffer *text, struct error *err);
