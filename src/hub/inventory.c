/* Listing and removing what the cache holds. */
#include "hub/hub.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "hub/name.h"
#include "hub/ollama.h"
#include "hub/shared_blobs.h"
#include "hub/store.h"

struct inventory {
    struct hub_model *models;
    size_t count, capacity;
};

/* Takes over the name. A model that an earlier snapshot had is not added again. */
static void add_model(struct inventory *inventory, struct hub_model model)
{
    for (size_t i = 0; i < inventory->count; i++) {
        if (!strcmp(inventory->models[i].name, model.name) && inventory->models[i].partial == model.partial) {
            free(model.name);
            return;
        }
    }
    inventory->models = xgrow(inventory->models, &inventory->capacity, inventory->count + 1, sizeof model);
    inventory->models[inventory->count++] = model;
}

static void add_snapshot(struct inventory *inventory, const char *repository, const char *commit)
{
    char *folder = store_path(repository, "snapshots/%s", commit);
    struct listing listing = listing_of_folder(folder, SNAPSHOT_DEPTH);
    struct error absent;
    if (listing_is_checkpoint(&listing)) {
        listing_choose_checkpoint(&listing);
        bool whole = listing_choose_weights(&listing, folder, &absent);
        add_model(inventory, (struct hub_model){xstrdup(repository), listing_chosen_bytes(&listing), !whole});
    }
    for (size_t i = 0; i < listing.count; i++) {
        const char *path = listing.files[i].path;
        struct gguf_name name = gguf_name_parse(path);
        if (name.role != GGUF_MODEL && name.role != GGUF_DRAFTER)
            continue;
        int64_t earlier = listing_chosen_bytes(&listing);
        bool whole = listing_choose_gguf(&listing, name.role, path, &absent);
        struct str tag = name.role == GGUF_MODEL ? name.tag : str_from(path);
        add_model(inventory, (struct hub_model){xformat("%s:%.*s", repository, STR_ARGS(tag)),
                                                listing_chosen_bytes(&listing) - earlier, !whole});
    }
    listing_free(&listing);
    free(folder);
}

/* The blobs, with the unfinished ones chosen. */
static struct listing list_blobs(const char *repository)
{
    char *folder = store_path(repository, "blobs");
    struct listing blobs = listing_of_folder(folder, 0);
    for (size_t i = 0; i < blobs.count; i++)
        blobs.files[i].chosen = strstr(blobs.files[i].path, PARTIAL_ENDING);
    free(folder);
    return blobs;
}

static void add_repository(struct inventory *inventory, const char *repository)
{
    struct listing blobs = list_blobs(repository);
    if (listing_chosen_bytes(&blobs))
        add_model(inventory, (struct hub_model){xstrdup(repository), listing_chosen_bytes(&blobs), true});
    listing_free(&blobs);
    struct folder_list commits = store_commits(repository);
    for (size_t i = 0; i < commits.count; i++)
        add_snapshot(inventory, repository, commits.names[i]);
    folder_list_free(&commits);
}

struct hub_model *hub_list(size_t *count)
{
    struct inventory inventory = {0};
    struct folder_list repositories = store_repositories();
    for (size_t i = 0; i < repositories.count; i++)
        add_repository(&inventory, repositories.names[i]);
    folder_list_free(&repositories);
    struct listing ollama = ollama_list();
    for (size_t i = 0; i < ollama.count; i++)
        add_model(&inventory,
                  (struct hub_model){xformat(OLLAMA_PREFIX "%s", ollama.files[i].path), ollama.files[i].size, false});
    listing_free(&ollama);
    *count = inventory.count;
    return inventory.models;
}

void hub_list_free(struct hub_model *models, size_t count)
{
    for (size_t i = 0; i < count; i++)
        free(models[i].name);
    free(models);
}

static bool is_downloading(const char *repository)
{
    char *folder = store_lock_path(repository, "");
    struct listing locks = listing_of_folder(folder, 0);
    bool held = false;
    for (size_t i = 0; i < locks.count && !held; i++) {
        char *path = store_lock_path(repository, locks.files[i].path);
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        held = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        if (fd >= 0)
            close(fd);
        free(path);
    }
    listing_free(&locks);
    free(folder);
    return held;
}

/* The bytes of a repository's own files, with nothing counted again through a link. */
static int64_t stored_bytes(const char *folder)
{
    struct listing listing = listing_of_folder(folder, SNAPSHOT_DEPTH + 2);
    int64_t bytes = 0;
    for (size_t i = 0; i < listing.count; i++) {
        char *path = xformat("%s/%s", folder, listing.files[i].path);
        struct stat status;
        bytes += lstat(path, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
        free(path);
    }
    listing_free(&listing);
    return bytes;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static bool remove_tree(const char *path, struct error *err)
{
    return nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0 ||
           failure(err, "cannot remove %s: %s", path, strerror(errno));
}

/* Removes a snapshot's chosen entries, and notes in `kept` the blobs that the others link to. */
static bool remove_chosen(const char *folder, const struct listing *listing, struct listing *kept, struct error *err)
{
    bool ok = true;
    for (size_t i = 0; i < listing->count && ok; i++) {
        char *path = xformat("%s/%s", folder, listing->files[i].path), target[PATH_MAX] = "";
        if (listing->files[i].chosen)
            ok = remove_tree(path, err);
        else
            listing_add(kept, readlink(path, target, sizeof target - 1) > 0 ? file_name_in(target) : "", 0);
        free(path);
    }
    return ok;
}

static bool remove_blobs_except(const char *repository, const struct listing *kept, struct error *err)
{
    struct listing blobs = list_blobs(repository);
    bool ok = true;
    for (size_t i = 0; i < blobs.count && ok; i++) {
        char *path = store_path(repository, "blobs/%s", blobs.files[i].path);
        ok = listing_find(kept, blobs.files[i].path) || remove_tree(path, err);
        free(path);
    }
    listing_free(&blobs);
    return ok;
}

/* Multi-token predictors go with the last of their models. */
static void choose_orphans(struct listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        if (!listing->files[i].chosen && listing_tag(&listing->files[i]).length)
            return;
    for (size_t i = 0; i < listing->count; i++)
        listing->files[i].chosen |= gguf_name_parse(listing->files[i].path).role == GGUF_MTP;
}

/* An unfinished download does not say which file it will become, so a tag that names no finished file removes those. */
static bool remove_tag(const struct hub_name *name, const char *repository_folder, struct error *err)
{
    struct listing kept = {0}, blobs = list_blobs(name->repository);
    struct folder_list commits = store_commits(name->repository);
    bool ok = true, found = false;
    for (size_t i = 0; i < commits.count && ok; i++) {
        char *folder = store_path(name->repository, "snapshots/%s", commits.names[i]);
        struct listing listing = listing_of_folder(folder, SNAPSHOT_DEPTH);
        listing_choose_gguf(&listing, GGUF_MODEL, name->tag, err);
        if (listing_chosen_bytes(&listing)) {
            found = true;
            choose_orphans(&listing);
        }
        ok = remove_chosen(folder, &listing, &kept, err);
        listing_free(&listing);
        free(folder);
    }
    for (size_t i = 0; i < blobs.count && found; i++)
        if (blobs.files[i].chosen)
            listing_add(&kept, blobs.files[i].path, 0);
    if (ok && !found && !listing_chosen_bytes(&blobs))
        ok = failure_as(err, ERROR_NOT_FOUND, "%s:%s is not in the cache; see 'roton list'", name->repository,
                        name->tag);
    ok = ok && (kept.count ? remove_blobs_except(name->repository, &kept, err) : remove_tree(repository_folder, err));
    folder_list_free(&commits);
    listing_free(&blobs);
    listing_free(&kept);
    return ok;
}

bool hub_remove(const char *text, int64_t *freed_bytes, struct error *err)
{
    if (ollama_name_in(text))
        return failure(err, "Roton only reads Ollama's models; remove this one with 'ollama rm'");
    struct hub_name name;
    if (!hub_name_parse(text, &name, err))
        return failure_as(err, ERROR_NOT_FOUND, "%s is not the name of a model in the cache; see 'roton list'", text);
    if (is_downloading(name.repository))
        return failure_as(err, ERROR_BUSY, "another process is downloading from %s; stop it first", name.repository);
    char *folder = store_path(name.repository, "%s", "");
    int64_t before = stored_bytes(folder);
    struct listing shared = shared_blobs_of(name.repository);
    bool ok;
    if (!file_is_directory(folder))
        ok = failure_as(err, ERROR_NOT_FOUND, "%s is not in the cache; see 'roton list'", name.repository);
    else
        ok = name.tag[0] ? remove_tag(&name, folder, err) : remove_tree(folder, err);
    *freed_bytes = before - stored_bytes(folder);
    ok = ok && shared_blobs_remove_unused(&shared, freed_bytes, err);
    listing_free(&shared);
    free(folder);
    return ok;
}
