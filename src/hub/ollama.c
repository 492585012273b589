/* A store holds blobs/sha256-HASH, and a manifest for each model at FOLDER/HOST/OWNER/MODEL/TAG that lists its layers:
 * the weights, the system prompt and so on. Newer versions of Ollama have a second such folder. */
#include "hub/ollama.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/file.h"

#define LAYER_TYPE "application/vnd.ollama.image."

enum { MANIFEST_DEPTH = 3 };

struct catalog {
    struct catalog_entry {
        char *name, *store, *manifest;
    } * entries;
    size_t count, capacity;
};

static const char *skip_prefix(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) ? text : text + strlen(prefix);
}

const char *ollama_name_in(const char *model)
{
    const char *name = skip_prefix(model, OLLAMA_PREFIX);
    return name == model || file_exists(model) ? NULL : name;
}

/* [[HOST/]OWNER/]MODEL, less the host and the owner that go without saying. */
static const char *shorten(const char *name)
{
    return skip_prefix(skip_prefix(skip_prefix(name, "registry.ollama.ai/"), "ollama.com/"), "library/");
}

static const struct catalog_entry *catalog_find(const struct catalog *catalog, const char *name)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (!strcasecmp(catalog->entries[i].name, name))
            return &catalog->entries[i];
    return NULL;
}

static void add_manifests(struct catalog *catalog, const char *store, const char *folder_name)
{
    char *folder = xformat("%s/%s", store, folder_name);
    struct listing manifests = listing_of_folder(folder, MANIFEST_DEPTH);
    for (size_t i = 0; i < manifests.count; i++) {
        char *name = xstrdup(shorten(manifests.files[i].path)), *before_tag = strrchr(name, '/');
        if (before_tag)
            *before_tag = ':';
        if (!before_tag || catalog_find(catalog, name)) {
            free(name);
            continue;
        }
        catalog->entries = xgrow(catalog->entries, &catalog->capacity, catalog->count + 1, sizeof *catalog->entries);
        catalog->entries[catalog->count++] =
            (struct catalog_entry){name, xstrdup(store), xformat("%s/%s", folder, manifests.files[i].path)};
    }
    listing_free(&manifests);
    free(folder);
}

static void add_store(struct catalog *catalog, const char *store)
{
    add_manifests(catalog, store, "manifests-v2");
    add_manifests(catalog, store, "manifests");
}

/* Ollama keeps its models in the user's home, or in that of the service which its installer or a package sets up. */
static struct catalog catalog_read(void)
{
    static const char *const services[] = {"/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models",
                                           "/var/lib/ollama"};
    struct catalog catalog = {0};
    const char *given = getenv("OLLAMA_MODELS"), *home = getenv("HOME");
    if (given && *given) {
        add_store(&catalog, given);
        return catalog;
    }
    char *own = xformat("%s/.ollama/models", home ? home : ".");
    add_store(&catalog, own);
    free(own);
    for (size_t i = 0; i < COUNT_OF(services); i++)
        add_store(&catalog, services[i]);
    return catalog;
}

static void catalog_free(struct catalog *catalog)
{
    for (size_t i = 0; i < catalog->count; i++) {
        free(catalog->entries[i].name);
        free(catalog->entries[i].store);
        free(catalog->entries[i].manifest);
    }
    free(catalog->entries);
}

/* The blob of the first item of `list` that has this value under `key`, or NULL. */
static char *blob_path(const char *store, struct json_object *list, const char *key, const char *value)
{
    for (size_t i = 0; json_object_is_type(list, json_type_array) && i < json_object_array_length(list); i++) {
        struct json_object *item = json_object_array_get_idx(list, i);
        struct str digest = json_str(json_get(item, "digest"));
        if (str_equal(json_str(json_get(item, key)), str_from(value)) && str_starts_with(digest, STR("sha256:")) &&
            !strchr(digest.data, '/'))
            return xformat("%s/blobs/sha256-%s", store, digest.data + strlen("sha256:"));
    }
    return NULL;
}

static char *layer_path(const char *store, struct json_object *manifest, const char *type)
{
    return blob_path(store, json_get(manifest, "layers"), "mediaType", type);
}

/* A name may stand for a list of manifests, one for each of Ollama's runners, of which only some were downloaded. */
static struct json_object *read_manifest(const struct catalog_entry *entry, struct error *err)
{
    static const char *const choices[][2] = {{"runner", "llamacpp"}, {"runner", "ggml"}, {"format", "gguf"}};
    struct json_object *manifest = json_read_file(entry->manifest, err);
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        char *path = blob_path(entry->store, json_get(manifest, "manifests"), choices[i][0], choices[i][1]);
        if (path && file_exists(path)) {
            json_object_put(manifest);
            manifest = json_read_file(path, err);
        }
        free(path);
    }
    return manifest;
}

/* Returns the manifest, and the store's path, which the caller frees. */
static struct json_object *find_manifest(const char *name, char **store, struct error *err)
{
    char *wanted = xformat("%s%s", shorten(name), strchr(file_name_in(name), ':') ? "" : ":latest");
    struct catalog catalog = catalog_read();
    const struct catalog_entry *entry = catalog_find(&catalog, wanted);
    struct json_object *manifest = entry ? read_manifest(entry, err) : NULL;
    *store = manifest ? xstrdup(entry->store) : NULL;
    if (!entry)
        error_set(err, ERROR_NOT_FOUND,
                  "Ollama has not downloaded %s; 'roton list' shows its models, and OLLAMA_MODELS names its folder",
                  name);
    catalog_free(&catalog);
    free(wanted);
    return manifest;
}

char *ollama_find(const char *name, struct error *err)
{
    char *store;
    struct json_object *manifest = find_manifest(name, &store, err);
    if (!manifest)
        return NULL;
    char *adapter = layer_path(store, manifest, LAYER_TYPE "adapter");
    char *weights = adapter ? NULL : layer_path(store, manifest, LAYER_TYPE "model");
    if (!weights)
        error_set(err, ERROR_FAILED, "Ollama's %s has %s", name,
                  adapter ? "a LoRA adapter, which Roton cannot apply" : "no GGUF file");
    json_object_put(manifest);
    free(adapter);
    free(store);
    return weights;
}

char *ollama_find_projector(const char *name)
{
    char *store;
    struct json_object *manifest = find_manifest(name, &store, &(struct error){0});
    if (!manifest)
        return NULL;
    char *projector = layer_path(store, manifest, LAYER_TYPE "projector");
    json_object_put(manifest);
    free(store);
    return projector;
}

struct json_object *ollama_read_modelfile(const char *name, struct error *err)
{
    static const struct {
        const char *key, *type;
        bool json;
    } layers[] = {
        {"system", LAYER_TYPE "system", false},
        {"parameters", LAYER_TYPE "params", true},
        {"messages", LAYER_TYPE "messages", true},
    };
    char *store;
    struct json_object *manifest = find_manifest(name, &store, err);
    struct json_object *modelfile = manifest ? json_object_new_object() : NULL;
    for (size_t i = 0; modelfile && i < COUNT_OF(layers); i++) {
        char *path = layer_path(store, manifest, layers[i].type);
        if (!path)
            continue;
        struct buffer text = {0};
        struct json_object *value = NULL;
        if (file_read_text(path, &text, err) && (!layers[i].json || json_parse(buffer_str(&text), &value, err))) {
            json_object_object_add(modelfile, layers[i].key,
                                   layers[i].json ? value : json_object_new_string(buffer_str(&text).data));
        } else {
            error_prefix(err, "cannot read the %s of Ollama's %s", layers[i].key, name);
            err->kind = ERROR_FAILED;
            json_object_put(modelfile);
            modelfile = NULL;
        }
        buffer_free(&text);
        free(path);
    }
    json_object_put(manifest);
    free(store);
    return modelfile;
}

struct listing ollama_list(void)
{
    struct listing models = {0};
    struct catalog catalog = catalog_read();
    for (size_t i = 0; i < catalog.count; i++) {
        const struct catalog_entry *entry = &catalog.entries[i];
        struct json_object *manifest = read_manifest(entry, &(struct error){0});
        char *weights = layer_path(entry->store, manifest, LAYER_TYPE "model");
        struct stat status;
        if (weights && stat(weights, &status) == 0)
            listing_add(&models, entry->name, status.st_size);
        free(weights);
        json_object_put(manifest);
    }
    catalog_free(&catalog);
    return models;
}
