#include "api/response_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/json_write.h"
#include "base/log.h"

#define ID_PREFIX "resp_"
#define FINISHED ".roton"
#define UNFINISHED ".writing"
#define MAGIC "roton-response "

enum {
    VERSION = 1,
    ID_DIGITS = 24,
    MAX_FILES = 4096,
    MAX_BYTES = 256 << 20,
    PRUNING_PARTS = 16, /* the files are listed only after each sixteenth of a limit has been written */
    ABANDONED_SECONDS = 60,
};

struct path {
    char text[PATH_MAX];
};

char *response_folder_path(const char *cache_folder)
{
    return xformat("%s/responses", cache_folder);
}

static struct path path_of(const struct response_folder *folder, const char *id, const char *ending)
{
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s%s", folder->path, id, ending);
    return path;
}

/* Only such names are ever opened or removed. */
static bool is_id_with(const char *name, const char *ending)
{
    if (!str_starts_with(str_from(name), STR(ID_PREFIX)))
        return false;
    const char *digits = name + strlen(ID_PREFIX);
    return strspn(digits, "0123456789abcdef") == ID_DIGITS && !strcmp(digits + ID_DIGITS, ending);
}

/* Whoever else could write there could put words into a user's conversation. */
static bool is_private(const struct response_folder *folder)
{
    struct stat status;
    return stat(folder->path, &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
           (!(status.st_mode & 077) || chmod(folder->path, 0700) == 0);
}

struct listed_file {
    struct response_id id;
    const char *ending;
    size_t bytes;
    double last_use;
};

static int latest_first(const void *a, const void *b)
{
    double x = ((const struct listed_file *)a)->last_use, y = ((const struct listed_file *)b)->last_use;
    return (x < y) - (x > y);
}

static struct listed_file *list_files(const struct response_folder *folder, size_t *count)
{
    struct listed_file *files = NULL;
    size_t capacity = *count = 0;
    DIR *listing = opendir(folder->path);
    for (const struct dirent *file; listing && (file = readdir(listing));) {
        const char *ending = is_id_with(file->d_name, FINISHED) ? FINISHED : UNFINISHED;
        struct stat status;
        if (!is_id_with(file->d_name, ending) || fstatat(dirfd(listing), file->d_name, &status, AT_SYMLINK_NOFOLLOW))
            continue;
        files = xgrow(files, &capacity, *count + 1, sizeof *files);
        struct listed_file *listed = &files[(*count)++];
        *listed = (struct listed_file){
            .ending = ending, .bytes = (size_t)status.st_size, .last_use = seconds_of(status.st_mtim)};
        memcpy(listed->id.text, file->d_name, strlen(ID_PREFIX) + ID_DIGITS);
    }
    if (listing)
        closedir(listing);
    if (files)
        qsort(files, *count, sizeof *files, latest_first);
    return files;
}

struct response_id *response_folder_list(struct response_folder *folder, size_t max_count, size_t max_bytes,
                                         size_t *count)
{
    size_t file_count, bytes = 0, kept = 0;
    struct listed_file *files = list_files(folder, &file_count);
    struct response_id *ids = xcalloc(max_count + 1, sizeof *ids);
    *count = folder->bytes_written = folder->files_written = 0;
    for (size_t i = 0; i < file_count; i++) {
        bool finished = !strcmp(files[i].ending, FINISHED);
        bytes += finished ? files[i].bytes : 0;
        kept += finished;
        bool too_many = kept > MAX_FILES - MAX_FILES / PRUNING_PARTS || bytes > MAX_BYTES - MAX_BYTES / PRUNING_PARTS;
        if (finished ? too_many : files[i].last_use < (double)(time(NULL) - ABANDONED_SECONDS))
            unlink(path_of(folder, files[i].id.text, files[i].ending).text);
        else if (finished && kept <= max_count && bytes <= max_bytes)
            ids[(*count)++] = files[i].id;
    }
    free(files);
    return ids;
}

/* The checksum takes in the id, so that a file under another's name is not believed. */
static void append_first_line(struct buffer *out, const char *id, struct str rest)
{
    struct hash sum = hash_chain(hash_bytes(id, strlen(id)), rest.data, rest.length);
    buffer_printf(out, MAGIC "%d %016" PRIx64 "%016" PRIx64 "\n", VERSION, sum.high, sum.low);
}

static void encode(struct buffer *out, struct str json, const struct stored_items *items)
{
    json_write(out, "{'response_bytes':%zu,'input_bytes':%zu,'named':[", json.length, items->input_length);
    for (size_t i = 0; i < items->named_count; i++) {
        json_write_comma(out);
        json_write(out, "{'id':'%s','start':%zu,'end':%zu}", items->named[i].id, items->named[i].start,
                   items->named[i].end);
    }
    json_write(out, "]}\n");
    buffer_append_str(out, json);
    buffer_append_str(out, buffer_str(&items->json));
}

/* There is no fsync: after a power cut, the checksum shows what did not arrive. */
static bool write_file(const struct response_folder *folder, const char *id, struct str first_line, struct str rest,
                       struct error *err)
{
    struct path temporary = path_of(folder, id, UNFINISHED);
    int fd = open(temporary.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    bool written =
        file && fwrite(first_line.data, first_line.length, 1, file) && fwrite(rest.data, rest.length, 1, file);
    written = file && fclose(file) == 0 && written;
    if (written && rename(temporary.text, path_of(folder, id, FINISHED).text) == 0)
        return true;
    error_set(err, ERROR_FAILED, "cannot write in %s: %s", folder->path, strerror(errno));
    if (!file && fd >= 0)
        close(fd);
    unlink(temporary.text);
    return false;
}

bool response_folder_write(struct response_folder *folder, const char *id, struct str json,
                           const struct stored_items *items, struct error *err)
{
    if (!file_is_directory(folder->path) && !file_make_folders(folder->path, 0700, err))
        return false;
    if (!is_private(folder))
        return failure(err, "%s belongs to another user, or others can open it", folder->path);
    struct buffer first_line = {0}, rest = {0};
    encode(&rest, json, items);
    append_first_line(&first_line, id, buffer_str(&rest));
    bool written = write_file(folder, id, buffer_str(&first_line), buffer_str(&rest), err);
    folder->bytes_written += first_line.length + rest.length;
    if (++folder->files_written >= MAX_FILES / PRUNING_PARTS || folder->bytes_written >= MAX_BYTES / PRUNING_PARTS)
        free(response_folder_list(folder, 0, 0, &(size_t){0}));
    buffer_free(&first_line);
    buffer_free(&rest);
    return written;
}

/* Moves `text` past its first line, and returns that with its line break. */
static struct str take_line(struct str *text)
{
    size_t end = str_find(*text, STR("\n"));
    struct str line = str_slice(*text, 0, end == SIZE_MAX ? text->length : end + 1);
    *text = str_slice(*text, line.length, text->length);
    return line;
}

static bool get_offset(struct json_object *object, const char *key, size_t most, size_t *offset)
{
    *offset = (size_t)json_object_get_int64(json_get(object, key));
    return json_object_is_type(json_get(object, key), json_type_int) && *offset <= most;
}

static bool decode_items(struct json_object *index, struct str text, struct stored_items *items)
{
    struct json_object *named = json_get(index, "named");
    if (!json_object_is_type(named, json_type_array) ||
        !get_offset(index, "input_bytes", text.length, &items->input_length))
        return false;
    for (size_t i = 0; i < json_object_array_length(named); i++) {
        struct json_object *item = json_object_array_get_idx(named, i);
        struct str id = json_str(json_get(item, "id"));
        size_t start, end;
        if (!id.length || !get_offset(item, "end", text.length, &end) || !get_offset(item, "start", end, &start))
            return false;
        stored_items_name(items, id.data, start, end);
    }
    buffer_append_str(&items->json, text);
    return true;
}

static bool decode(struct str text, const char *id, struct buffer *json, struct stored_items *items)
{
    struct str first_line = take_line(&text);
    struct buffer wanted = {0};
    append_first_line(&wanted, id, text);
    struct json_object *index = NULL;
    size_t length = 0;
    bool whole = str_equal(first_line, buffer_str(&wanted)) &&
                 json_parse(take_line(&text), &index, &(struct error){0}) &&
                 get_offset(index, "response_bytes", text.length, &length) &&
                 decode_items(index, str_slice(text, length, text.length), items);
    if (whole)
        buffer_append(json, text.data, length);
    json_object_put(index);
    buffer_free(&wanted);
    return whole;
}

static bool is_of_later_version(struct str text)
{
    char start[32];
    snprintf(start, sizeof start, "%.*s", (int)MIN(text.length, sizeof start - 1), text.data);
    return str_starts_with(text, STR(MAGIC)) && strtol(start + strlen(MAGIC), NULL, 10) > VERSION;
}

bool response_folder_read(const struct response_folder *folder, const char *id, struct buffer *json,
                          struct stored_items *items)
{
    struct mapped_file file;
    if (!is_id_with(id, "") || !is_private(folder) ||
        !file_map(path_of(folder, id, FINISHED).text, &file, &(struct error){0}))
        return false;
    struct str text = {(const char *)file.data, file.size};
    bool whole = file.size <= MAX_BYTES && decode(text, id, json, items);
    if (!whole && !is_of_later_version(text)) {
        log_warning("the stored response %s is damaged, and is removed", id);
        response_folder_remove(folder, id, &(struct error){0});
    }
    file_unmap(&file);
    return whole;
}

bool response_folder_touch(const struct response_folder *folder, const char *id)
{
    return utimensat(AT_FDCWD, path_of(folder, id, FINISHED).text, NULL, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT;
}

static bool remove_file(struct path path, struct error *err)
{
    return unlink(path.text) == 0 || errno == ENOENT ||
           failure(err, "cannot remove %s: %s", path.text, strerror(errno));
}

bool response_folder_remove(const struct response_folder *folder, const char *id, struct error *err)
{
    return remove_file(path_of(folder, id, FINISHED), err);
}

size_t response_folder_usage(const struct response_folder *folder, size_t *count)
{
    struct listed_file *files = list_files(folder, count);
    size_t bytes = 0;
    for (size_t i = 0; i < *count; i++)
        bytes += files[i].bytes;
    free(files);
    return bytes;
}

bool response_folder_clear(const struct response_folder *folder, struct error *err)
{
    size_t count;
    struct listed_file *files = list_files(folder, &count);
    bool cleared = true;
    for (size_t i = 0; i < count; i++)
        cleared &= remove_file(path_of(folder, files[i].id.text, files[i].ending), err);
    free(files);
    return cleared;
}
