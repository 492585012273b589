#include "weights/checkpoint.h"

#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/log.h"
#include "weights/safetensors.h"
#include "weights/tensor_names.h"

enum { MAX_PARTS = 99999 };

static void add_flattened(struct json_object *settings, const char *prefix, struct json_object *object)
{
    struct json_object_iter member;
    json_object_object_foreachC(object, member)
    {
        char *key = xformat("%s%s%s", prefix, *prefix ? "." : "", member.key);
        if (json_object_is_type(member.val, json_type_object))
            add_flattened(settings, key, member.val);
        else if (member.val)
            json_object_object_add(settings, key, json_object_get(member.val));
        free(key);
    }
}

static bool has_file(const char *folder, const char *name)
{
    char *path = xformat("%s/%s", folder, name);
    bool found = file_exists(path);
    free(path);
    return found;
}

static bool read_config(struct checkpoint *checkpoint, const char *folder, struct error *err)
{
    char *path = xformat("%s/config.json", folder);
    struct json_object *config = json_read_file(path, err);
    if (!config && !file_exists(path) && has_file(folder, "adapter_config.json"))
        error_set(err, ERROR_FAILED, "%s is a LoRA adapter; merge it into its model first", folder);
    else if (!config && !file_exists(path))
        error_set(err, ERROR_NOT_FOUND, "%s has no config.json; name a Hugging Face model folder or a GGUF file",
                  folder);
    free(path);
    if (!config)
        return false;

    struct json_object *text = json_object_get(json_get(config, "text_config"));
    json_object_object_del(config, "text_config");
    add_flattened(checkpoint->settings, "", config);
    if (json_object_is_type(text, json_type_object)) {
        if (json_get(config, "tie_word_embeddings")) /* the outer model owns the head */
            json_object_object_del(text, "tie_word_embeddings");
        json_object_object_del(text, "model_type");
        add_flattened(checkpoint->settings, "", text);
    }
    json_object_put(text);
    json_object_put(config);
    return true;
}

static bool add_shard(struct checkpoint *checkpoint, const char *folder, const char *name, struct error *err)
{
    char *path = xformat("%s/%s", folder, name);
    struct mapped_file file;
    bool ok = file_map(path, &file, err);
    if (ok) {
        checkpoint->shards = xrealloc(checkpoint->shards, checkpoint->shard_count + 1, sizeof file);
        checkpoint->shards[checkpoint->shard_count++] = file;
        ok = safetensors_list(path, &file, &checkpoint->tensors, err);
    }
    free(path);
    return ok;
}

/* The names of the shards, as keys. */
static struct json_object *list_shards(const char *index_path, struct error *err)
{
    struct json_object *index = json_read_file(index_path, err), *weight_map = json_get(index, "weight_map");
    struct json_object *names = json_object_is_type(weight_map, json_type_object) ? json_object_new_object() : NULL;
    if (!names) {
        if (index)
            error_set(err, ERROR_FAILED, "%s has no weight_map", index_path);
        json_object_put(index);
        return NULL;
    }
    struct json_object_iter member;
    json_object_object_foreachC(weight_map, member)
    {
        const char *name = json_str(member.val).data;
        if (!name || strstr(name, "..")) {
            error_set(err, ERROR_FAILED, "%s names no file in the folder for %s", index_path, member.key);
            json_object_put(names);
            names = NULL;
            break;
        }
        json_object_object_add(names, name, json_object_new_boolean(true));
    }
    json_object_put(index);
    return names;
}

static bool add_shards(struct checkpoint *checkpoint, const char *folder, struct json_object *names, bool skip_absent,
                       struct error *err)
{
    struct json_object_iter name;
    json_object_object_foreachC(names, name)
    {
        if ((!skip_absent || has_file(folder, name.key)) && !add_shard(checkpoint, folder, name.key, err))
            return false;
    }
    return true;
}

/* As in transformers, the single file wins over an index, which an earlier save may have left behind. An index that
 * names the single file may name extras too, such as a multi-token predictor. */
static bool add_weights(struct checkpoint *checkpoint, const char *folder, struct error *err)
{
    bool single = has_file(folder, SINGLE_WEIGHTS);
    if (!single && !has_file(folder, SHARD_INDEX))
        return failure_as(err, ERROR_NOT_FOUND, "%s has neither " SINGLE_WEIGHTS " nor " SHARD_INDEX "%s", folder,
                          has_file(folder, "pytorch_model.bin") || has_file(folder, "pytorch_model.bin.index.json")
                              ? "; Roton does not read PyTorch's pickles, so save the model again with transformers"
                              : "");
    char *index_path = xformat("%s/" SHARD_INDEX, folder);
    struct json_object *names = list_shards(index_path, err);
    bool ok = single && !json_get(names, SINGLE_WEIGHTS) ? add_shard(checkpoint, folder, SINGLE_WEIGHTS, err)
                                                         : names && add_shards(checkpoint, folder, names, single, err);
    json_object_put(names);
    free(index_path);
    return ok;
}

static bool open_folder(struct checkpoint *checkpoint, const char *folder, struct error *err)
{
    if (!read_config(checkpoint, folder, err) || !add_weights(checkpoint, folder, err))
        return false;
    if (has_file(folder, "adapter_config.json"))
        log_warning("%s also holds a LoRA adapter, which Roton does not apply", folder);
    tensor_names_normalise(&checkpoint->tensors);
    return true;
}

/* Lists of anything but integers become empty lists: no family reads one, but that it is there still shows. */
static struct json_object *gguf_value(const struct gguf *gguf, const char *key)
{
    int64_t integer;
    double real;
    struct str text;
    if (gguf_get_int(gguf, key, &integer))
        return json_object_new_int64(integer);
    if (gguf_get_float(gguf, key, &real))
        return json_object_new_double(real);
    if (gguf_get_string(gguf, key, &text))
        return json_object_new_string_len(text.data, (int)MIN(text.length, (size_t)1 << 16));
    size_t count = 0;
    int64_t *integers = gguf_get_ints(gguf, key, &count);
    struct json_object *array = json_object_new_array();
    for (size_t i = 0; i < MIN(count, (size_t)1 << 12); i++)
        json_object_array_add(array, json_object_new_int64(integers[i]));
    free(integers);
    return array;
}

static void read_gguf_settings(struct json_object *settings, const struct gguf *gguf)
{
    struct str architecture = STR("");
    gguf_get_string(gguf, "general.architecture", &architecture);
    for (size_t i = 0; i < gguf_key_count(gguf); i++) {
        struct str spelling = gguf_key(gguf, i);
        if (str_starts_with(spelling, STR("tokenizer.")) || spelling.length > 256)
            continue;
        char *key = xformat("%.*s", STR_ARGS(spelling));
        bool prefixed = str_starts_with(str_from(key), architecture) && key[architecture.length] == '.';
        json_object_object_add(settings, prefixed ? key + architecture.length + 1 : key, gguf_value(gguf, key));
        free(key);
    }
}

static bool add_part(struct checkpoint *checkpoint, const char *path, struct error *err)
{
    struct gguf *gguf = gguf_open(path, err);
    if (!gguf)
        return false;
    checkpoint->parts = xrealloc(checkpoint->parts, checkpoint->part_count + 1, sizeof gguf);
    checkpoint->parts[checkpoint->part_count++] = gguf;
    int64_t number = 0;
    gguf_get_int(gguf, "split.no", &number);
    if (number != (int64_t)checkpoint->part_count - 1)
        return failure(err, "%s is not part %zu of its model; a split model is opened by its -00001-of- file", path,
                       checkpoint->part_count);
    return gguf_list_tensors(gguf, &checkpoint->tensors, err);
}

static bool add_later_parts(struct checkpoint *checkpoint, const char *first, int count, struct error *err)
{
    char *ending = xformat("-00001-of-%05d", count);
    const char *found = strcasestr(file_name_in(first), ending);
    bool ok = found || failure(err, "%s is the first of %d parts, so its name must hold %s", first, count, ending);
    for (int part = 2; ok && part <= count; part++) {
        char *path = xformat("%.*s-%05d%s", (int)(found - first), first, part, found + strlen("-00001"));
        ok = add_part(checkpoint, path, err);
        free(path);
    }
    free(ending);
    return ok;
}

static bool open_gguf(struct checkpoint *checkpoint, const char *path, struct error *err)
{
    const char *extension = strrchr(path, '.');
    if (extension && !strcasecmp(extension, ".safetensors"))
        return failure(err, "%s holds only tensors; name the folder that holds it and config.json", path);
    if (!add_part(checkpoint, path, err))
        return false;
    read_gguf_settings(checkpoint->settings, checkpoint->parts[0]);
    int64_t parts = 1;
    gguf_get_int(checkpoint->parts[0], "split.count", &parts);
    return parts <= 1 || add_later_parts(checkpoint, path, (int)MIN(parts, MAX_PARTS), err);
}

struct checkpoint *checkpoint_open(const char *path, struct error *err)
{
    struct checkpoint *checkpoint = xcalloc(1, sizeof *checkpoint);
    checkpoint->format = file_is_directory(path) ? FORMAT_FOLDER : FORMAT_GGUF;
    checkpoint->path = xstrdup(path);
    checkpoint->settings = json_object_new_object();
    if (checkpoint->format == FORMAT_FOLDER ? open_folder(checkpoint, path, err) : open_gguf(checkpoint, path, err)) {
        if (tensor_list_sort(&checkpoint->tensors, err))
            return checkpoint;
        error_prefix(err, "%s", path);
    }
    checkpoint_close(checkpoint);
    return NULL;
}

bool checkpoint_add_settings(struct checkpoint *checkpoint, const char *file, const char *prefix, struct error *err)
{
    if (checkpoint->format != FORMAT_FOLDER || !has_file(checkpoint->path, file))
        return true;
    char *path = xformat("%s/%s", checkpoint->path, file);
    struct json_object *settings = json_read_file(path, err);
    if (settings)
        add_flattened(checkpoint->settings, prefix, settings);
    json_object_put(settings);
    free(path);
    return settings;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->part_count; i++)
        gguf_close(checkpoint->parts[i]);
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        file_unmap(&checkpoint->shards[i]);
    free(checkpoint->path);
    free(checkpoint->parts);
    free(checkpoint->shards);
    tensor_list_free(&checkpoint->tensors);
    json_object_put(checkpoint->settings);
    free(checkpoint);
}
