#include "backend/vulkan/pipeline_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/log.h"

#define SUBFOLDER "%s/pipelines"
#define VERSION "Roton pipelines 1\n"

enum { VERSION_BYTES = sizeof VERSION - 1, HEADER_BYTES = VERSION_BYTES + sizeof(struct hash) };
enum { KEPT_SECONDS = 30 * 24 * 3600 };

static char *path_of(const char *folder, struct hash key)
{
    return xformat(SUBFOLDER "/%016llx", folder, (unsigned long long)key.low);
}

bool pipeline_file_read(const char *folder, struct hash key, struct buffer *bytes)
{
    char *path = path_of(folder, key);
    struct mapped_file file;
    bool whole = false;
    if (file_map(path, &file, &(struct error){0})) {
        if (file.size > HEADER_BYTES && !memcmp(file.data, VERSION, VERSION_BYTES)) {
            struct hash sum = hash_chain(key, file.data + HEADER_BYTES, file.size - HEADER_BYTES);
            whole = !memcmp(file.data + VERSION_BYTES, &sum, sizeof sum);
        }
        if (whole) {
            buffer_append(bytes, file.data + HEADER_BYTES, file.size - HEADER_BYTES);
            utimensat(AT_FDCWD, path, NULL, 0);
        }
        file_unmap(&file);
    }
    free(path);
    return whole;
}

static void remove_unused(const char *subfolder)
{
    DIR *listing = opendir(subfolder);
    if (!listing)
        return;
    struct stat status;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (!fstatat(dirfd(listing), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) && S_ISREG(status.st_mode) &&
            strspn(entry->d_name, "0123456789abcdef") == 16 && status.st_mtime < time(NULL) - KEPT_SECONDS)
            unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}

static bool write_whole(const char *path, struct str bytes, struct error *err)
{
    char *temporary = xformat("%s.XXXXXX", path);
    int fd = mkstemp(temporary);
    errno = fd < 0 ? errno : ENOSPC; /* which a short write does not set */
    bool written = fd >= 0 && write(fd, bytes.data, bytes.length) == (ssize_t)bytes.length && !rename(temporary, path);
    if (!written)
        error_set(err, ERROR_FAILED, "%s cannot be written: %s", path, strerror(errno));
    if (fd >= 0 && !written)
        unlink(temporary);
    if (fd >= 0)
        close(fd);
    free(temporary);
    return written;
}

void pipeline_file_write(const char *folder, struct hash key, struct str bytes)
{
    char *subfolder = xformat(SUBFOLDER, folder), *path = path_of(folder, key);
    struct hash sum = hash_chain(key, bytes.data, bytes.length);
    struct buffer file = {0};
    buffer_append_str(&file, STR(VERSION));
    buffer_append(&file, &sum, sizeof sum);
    buffer_append_str(&file, bytes);
    struct error err;
    remove_unused(subfolder);
    if (!file_make_folders(subfolder, 0700, &err) || !write_whole(path, buffer_str(&file), &err))
        log_warning("the next start must compile the GPU's kernels again: %s", err.message);
    buffer_free(&file);
    free(path);
    free(subfolder);
}
