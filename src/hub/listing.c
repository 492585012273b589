#include "hub/listing.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/json.h"

#define SHARD_INDEX "model.safetensors.index.json"
#define SPLIT_ENDING "-00001-of-00000.gguf"

struct listed_file *listing_add(struct listing *listing, const char *path, int64_t size)
{
    listing->files = xgrow(listing->files, &listing->capacity, listing->count + 1, sizeof *listing->files);
    listing->files[listing->count] = (struct listed_file){.path = xstrdup(path), .size = size};
    return &listing->files[listing->count++];
}

struct listed_file *listing_find(const struct listing *listing, const char *path)
{
    for (size_t i = 0; i < listing->count; i++)
        if (!strcmp(listing->files[i].path, path))
            return &listing->files[i];
    return NULL;
}

int64_t listing_chosen_bytes(const struct listing *listing)
{
    int64_t bytes = 0;
    for (size_t i = 0; i < listing->count; i++)
        bytes += listing->files[i].chosen ? listing->files[i].size : 0;
    return bytes;
}

void listing_free(struct listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->files[i].path);
    free(listing->files);
    *listing = (struct listing){0};
}

static void add_folder(struct listing *listing, const char *folder, size_t root_length, int depth)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        char *path = xformat("%s/%s", folder, name);
        struct stat status;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && stat(path, &status) == 0) {
            if (S_ISREG(status.st_mode))
                listing_add(listing, path + root_length + 1, status.st_size);
            else if (S_ISDIR(status.st_mode) && depth > 0)
                add_folder(listing, path, root_length, depth - 1);
        }
        free(path);
        free(entries[i]);
    }
    free(entries);
}

struct listing listing_of_folder(const char *folder, int depth)
{
    struct listing listing = {0};
    add_folder(&listing, folder, strlen(folder), depth);
    return listing;
}

static bool matches(const char *pattern, const char *text)
{
    return !fnmatch(pattern, text, FNM_CASEFOLD);
}

static bool is_split(const char *path)
{
    return matches("*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].gguf", path);
}

static const char *base_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

struct str listing_tag(const struct listed_file *file)
{
    const char *name = base_name(file->path);
    bool companion = matches("*mmproj*", name) || matches("mtp-*", name) || matches("imatrix*", name);
    if (!matches("*.gguf", name) || companion || (is_split(name) && !matches("*-00001-of-?????.gguf", name)))
        return STR("");
    size_t end = strlen(name) - strlen(is_split(name) ? SPLIT_ENDING : ".gguf"), start = end;
    while (start > 0 && name[start - 1] != '-' && name[start - 1] != '.')
        start--;
    if (start >= 4 && !strncasecmp(name + start - 4, "-UD-", 4)) /* Unsloth's mixes of types */
        start -= 3;
    return (struct str){name + start, end - start};
}

bool listing_is_checkpoint(const struct listing *listing)
{
    return listing_find(listing, "config.json") &&
           (listing_find(listing, SHARD_INDEX) || listing_find(listing, "model.safetensors"));
}

static bool choose(struct listing *listing, const char *path)
{
    struct listed_file *file = listing_find(listing, path);
    if (file)
        file->chosen = true;
    return file;
}

void listing_choose_checkpoint(struct listing *listing)
{
    static const char *const settings[] = {
        "config.json",         "generation_config.json", "tokenizer.json",          "tokenizer_config.json",
        "chat_template.jinja", "chat_template.json",     "special_tokens_map.json",
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        choose(listing, settings[i]);
    if (!choose(listing, SHARD_INDEX))
        choose(listing, "model.safetensors");
}

static bool choose_mapped(struct listing *listing, struct json_object *weight_map, struct error *err)
{
    if (!json_object_is_type(weight_map, json_type_object))
        return failure(err, SHARD_INDEX " has no weight_map");
    struct json_object_iter member;
    json_object_object_foreachC(weight_map, member)
    {
        const char *shard = json_str(member.val).data;
        if (!shard || !choose(listing, shard))
            return failure(err, SHARD_INDEX " names the shard %s, which is not there", shard ? shard : "null");
    }
    return true;
}

bool listing_choose_shards(struct listing *listing, const char *folder, struct error *err)
{
    if (!listing_find(listing, SHARD_INDEX))
        return true;
    char *path = xformat("%s/" SHARD_INDEX, folder);
    struct json_object *index = json_read_file(path, err);
    bool ok = index && choose_mapped(listing, json_get(index, "weight_map"), err);
    json_object_put(index);
    free(path);
    return ok;
}

/* Of several with one tag, the plainest name wins. */
static const struct listed_file *find_tagged(const struct listing *listing, const char *wanted)
{
    const struct listed_file *best = NULL;
    for (size_t i = 0; i < listing->count; i++) {
        const struct listed_file *file = &listing->files[i];
        struct str tag = listing_tag(file);
        bool tagged = tag.length == strlen(wanted) && !strncasecmp(tag.data, wanted, tag.length);
        bool named = !strcasecmp(file->path, wanted) || !strcasecmp(base_name(file->path), wanted);
        if (tag.length && (tagged || named) && (!best || strlen(file->path) < strlen(best->path)))
            best = file;
    }
    return best;
}

/* Publishers delete files, so there is an order of preference rather than one default. */
static const struct listed_file *find_default(const struct listing *listing)
{
    static const char *const preferred[] = {"Q4_K_M", "UD-Q4_K_XL", "UD-Q4_K_M", "Q4_K_S", "IQ4_XS", "Q4_0",
                                            "Q5_K_M", "Q6_K",       "Q8_0",      "BF16",   "F16",    "F32"};
    const struct listed_file *file = NULL;
    for (size_t i = 0; i < COUNT_OF(preferred) && !file; i++)
        file = find_tagged(listing, preferred[i]);
    if (file)
        return file;
    for (size_t i = 0; i < listing->count; i++) {
        if (!listing_tag(&listing->files[i]).length)
            continue;
        if (file)
            return NULL;
        file = &listing->files[i];
    }
    return file;
}

static void fail_with_tags(const struct listing *listing, const char *wanted, struct error *err)
{
    struct buffer tags = {0};
    for (size_t i = 0; i < listing->count; i++) {
        struct str tag = listing_tag(&listing->files[i]);
        if (tag.length)
            buffer_printf(&tags, " %.*s", STR_ARGS(tag));
    }
    if (!tags.length && *wanted)
        error_set(err, ERROR_NOT_FOUND, "there is no GGUF file for :%s to pick", wanted);
    else if (!tags.length)
        error_set(err, ERROR_NOT_FOUND, "there is neither a GGUF file nor config.json with safetensors weights");
    else if (*wanted)
        error_set(err, ERROR_NOT_FOUND, "there is no %s file; the tags are:%s", wanted, tags.data);
    else
        error_set(err, ERROR_NOT_FOUND, "there are several GGUF files; pick one of:%s", tags.data);
    buffer_free(&tags);
}

static bool choose_later_parts(struct listing *listing, const char *first, struct error *err)
{
    int stem = (int)(strlen(first) - strlen(SPLIT_ENDING));
    long parts = strtol(first + stem + strlen("-00001-of-"), NULL, 10);
    bool ok = true;
    for (long part = 2; ok && part <= parts; part++) {
        char *path = xformat("%.*s-%05ld%s", stem, first, part, first + stem + strlen("-00001"));
        ok = choose(listing, path) || failure_as(err, ERROR_NOT_FOUND, "the part %s is not there", path);
        free(path);
    }
    return ok;
}

const struct listed_file *listing_choose_gguf(struct listing *listing, const char *tag, struct error *err)
{
    const struct listed_file *first = *tag ? find_tagged(listing, tag) : find_default(listing);
    if (!first) {
        fail_with_tags(listing, tag, err);
        return NULL;
    }
    choose(listing, first->path);
    return !is_split(first->path) || choose_later_parts(listing, first->path, err) ? first : NULL;
}
