#include "hub/hub.h"

#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/file.h"
#include "hub/download.h"
#include "hub/name.h"
#include "hub/ollama.h"
#include "hub/store.h"

static bool download_chosen(struct hub_client *client, const char *repository, const char *commit,
                            struct listing *listing, struct error *err)
{
    for (size_t i = 0; i < listing->count; i++) {
        struct listed_file *file = &listing->files[i];
        if (file->chosen && !download_file(client, repository, commit, file, err))
            return false;
        file->chosen = false;
    }
    return true;
}

static char *pull_listed(struct hub_client *client, const struct hub_name *name, const char *commit,
                         struct listing *listing, struct error *err)
{
    char *path;
    bool ok;
    if (!name->tag[0] && listing_is_checkpoint(listing)) {
        path = store_path(name->repository, "snapshots/%s", commit);
        listing_choose_checkpoint(listing);
        ok = download_chosen(client, name->repository, commit, listing, err) &&
             listing_choose_shards(listing, path, err);
    } else {
        const struct listed_file *first = listing_choose_gguf(listing, name->tag, err);
        path = first ? store_path(name->repository, "snapshots/%s/%s", commit, first->path) : NULL;
        ok = first;
    }
    if (ok && download_chosen(client, name->repository, commit, listing, err) &&
        store_set_main(name->repository, commit, err))
        return path;
    free(path);
    return NULL;
}

static char *pull(const struct hub_name *name, struct error *err)
{
    struct hub_client *client = hub_client_new(name->repository, err);
    struct listing listing = {0};
    char commit[COMMIT_LENGTH + 1], *path = NULL;
    if (client && hub_client_list(client, commit, &listing, err))
        path = pull_listed(client, name, commit, &listing, err);
    if (!path)
        error_prefix(err, "cannot pull %s", name->repository);
    listing_free(&listing);
    hub_client_free(client);
    return path;
}

char *hub_pull(const char *text, struct error *err)
{
    struct hub_name name;
    return hub_name_parse(text, &name, err) ? pull(&name, err) : NULL;
}

/* Other tools fetch only the files that they need, and no snapshot says what it lacks. */
static bool has_chat_template(const struct listing *listing, const char *folder)
{
    char *path = xformat("%s/tokenizer_config.json", folder);
    struct buffer settings = {0};
    bool found =
        file_read_text(path, &settings, &(struct error){0}) &&
        (listing_find(listing, "chat_template.jinja") || strstr(buffer_str(&settings).data, "\"chat_template\""));
    buffer_free(&settings);
    free(path);
    return found;
}

enum wanted { WEIGHTS, WITH_TOKENIZER, WITH_TEMPLATE };

static char *find_in_snapshot(const char *folder, const char *tag, enum wanted wanted)
{
    struct listing listing = listing_of_folder(folder, SNAPSHOT_DEPTH);
    struct error absent;
    char *path = NULL;
    if (!tag[0] && listing_is_checkpoint(&listing)) {
        if (listing_choose_shards(&listing, folder, &absent) &&
            (wanted == WEIGHTS || listing_find(&listing, "tokenizer.json")) &&
            (wanted != WITH_TEMPLATE || has_chat_template(&listing, folder)))
            path = xstrdup(folder);
    } else {
        const struct listed_file *first = listing_choose_gguf(&listing, tag, &absent);
        path = first ? xformat("%s/%s", folder, first->path) : NULL;
    }
    listing_free(&listing);
    return path;
}

static char *find_cached(const struct hub_name *name, enum wanted wanted)
{
    struct folder_list commits = store_commits(name->repository);
    char *path = NULL;
    for (size_t i = 0; i < commits.count && !path; i++) {
        char *folder = store_path(name->repository, "snapshots/%s", commits.names[i]);
        path = find_in_snapshot(folder, name->tag, wanted);
        free(folder);
    }
    folder_list_free(&commits);
    return path;
}

/* A folder that holds a GGUF file in place of a checkpoint stands for that file. */
static char *resolve_path(const char *path)
{
    struct listing listing = listing_of_folder(path, 0);
    const struct listed_file *file =
        listing_is_checkpoint(&listing) ? NULL : listing_choose_gguf(&listing, "", &(struct error){0});
    char *resolved = file ? xformat("%s/%s", path, file->path) : xstrdup(path);
    listing_free(&listing);
    return resolved;
}

static char *resolve(const char *model, enum wanted wanted, struct error *err)
{
    if (file_exists(model))
        return resolve_path(model);
    if (!strncasecmp(model, OLLAMA_PREFIX, strlen(OLLAMA_PREFIX)))
        return ollama_find(model + strlen(OLLAMA_PREFIX), err);
    struct hub_name name;
    if (!hub_name_parse(model, &name, err))
        return NULL;
    char *path = find_cached(&name, wanted);
    if (!path)
        path = pull(&name, err);
    if (!path)
        path = find_cached(&name, WITH_TOKENIZER);
    if (!path && err->kind == ERROR_NOT_FOUND && !strcmp(model, name.repository))
        error_prefix(err, "%s is no file or folder here", model);
    return path;
}

char *hub_resolve(const char *model, struct error *err)
{
    return resolve(model, WITH_TEMPLATE, err);
}

char *hub_resolve_weights(const char *model, struct error *err)
{
    return resolve(model, WEIGHTS, err);
}
