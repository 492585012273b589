#include "hub/ollama.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/json.h"

/* A name is [[HOST/]OWNER/]MODEL[:TAG]. */
static char *manifest_path(const char *store, const char *name)
{
    const char *slash = strrchr(name, '/'), *colon = strchrnul(slash ? slash : name, ':');
    const char *implied = !slash                       ? "registry.ollama.ai/library/"
                          : slash == strchr(name, '/') ? "registry.ollama.ai/"
                                                       : "";
    return xformat("%s/manifests/%s%.*s/%s", store, implied, (int)(colon - name), name, *colon ? colon + 1 : "latest");
}

static char *weights_path(const char *store, struct json_object *manifest)
{
    struct json_object *layers = json_get(manifest, "layers");
    for (size_t i = 0; json_object_is_type(layers, json_type_array) && i < json_object_array_length(layers); i++) {
        struct json_object *layer = json_object_array_get_idx(layers, i);
        struct str digest = json_str(json_get(layer, "digest"));
        if (str_equal(json_str(json_get(layer, "mediaType")), STR("application/vnd.ollama.image.model")) &&
            str_starts_with(digest, STR("sha256:")) && !strchr(digest.data, '/'))
            return xformat("%s/blobs/sha256-%s", store, digest.data + strlen("sha256:"));
    }
    return NULL;
}

static char *find_in(const char *store, const char *name, struct error *err)
{
    char *path = manifest_path(store, name);
    struct json_object *manifest = json_read_file(path, err);
    char *weights = weights_path(store, manifest);
    if (manifest && !weights)
        error_set(err, ERROR_FAILED, "Ollama's %s has no GGUF file", name);
    if (!manifest && err->kind == ERROR_NOT_FOUND)
        error_prefix(err, "Ollama has not downloaded %s (OLLAMA_MODELS names its folder)", name);
    json_object_put(manifest);
    free(path);
    return weights;
}

/* Ollama keeps its models in the user's home, or in that of the service its installer sets up. */
char *ollama_find(const char *name, struct error *err)
{
    const char *given = getenv("OLLAMA_MODELS"), *home = getenv("HOME");
    if (given && *given)
        return find_in(given, name, err);
    char *own = xformat("%s/.ollama/models", home ? home : ".");
    char *weights = find_in(own, name, err);
    free(own);
    return weights ? weights : find_in("/usr/share/ollama/.ollama/models", name, &(struct error){0});
}
