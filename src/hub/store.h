/* The Hugging Face cache on disk, laid out and locked as huggingface_hub does it. Returned paths are the caller's.
 *
 *     models--ORG--REPO/blobs/HASH              a file's bytes, under this name only once they are checked
 *                       snapshots/COMMIT/PATH   a link to its blob
 *                       refs/main               the newest commit
 *     .locks/models--ORG--REPO/HASH.lock */
#pragma once

#include "hub/listing.h"

enum { SNAPSHOT_DEPTH = 16 };

#define PARTIAL_ENDING ".incomplete" /* of a blob that is still arriving */

char *store_root(void);
char *store_token_path(void);

/* A path inside a repository's folder, and inside its folder of locks. */
PRINTF_LIKE(2) char *store_path(const char *repository, const char *format, ...);
char *store_lock_path(const char *repository, const char *name);

struct folder_list {
    char **names;
    size_t count;
};

/* The repositories in the cache, and the commits of one's snapshots with the main branch's first. */
struct folder_list store_repositories(void);
struct folder_list store_commits(const char *repository);
void folder_list_free(struct folder_list *list);

bool store_set_main(const char *repository, const char *commit, struct error *err);

/* Makes a snapshot's entry for a blob. */
bool store_link(const char *repository, const char *commit, const struct listed_file *file, struct error *err);

bool store_make_parents(const char *path, struct error *err);
