#include "hub/client.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "hub/store.h"

enum { MAX_TRIES = 5, MAX_WAIT_SECONDS = 300, MAX_REPLY_BYTES = 1 << 26, MAX_PAGES = 100, MAX_COMMIT_PROBES = 5 };

#define MAX_FILE_BYTES ((int64_t)1 << 44)

struct hub_client {
    CURL *curl;
    char *endpoint, *repository;
    struct curl_slist *authorization; /* NULL without a token */
    bool by_branch;                   /* a mirror that serves the main branch, but not by its commit */
    struct hub_watcher *watcher;
};

/* A request, across its tries. */
struct request {
    CURL *curl;
    hub_sink *sink; /* NULL asks for the headers alone */
    void *context;
    int64_t offset, size; /* the size is -1 when it is not known */
    struct error *err;

    bool receiving, sink_failed;
    long status, wait_seconds;
    struct listed_file described;  /* its size and hash, as the headers give them */
    bool linked_hash, linked_size; /* from a redirect, which knows better than the storage server it leads to */
    char commit[COMMIT_LENGTH + 2], error_code[64], next_page[2048];
};

static struct curl_slist *read_token(void)
{
    struct buffer token = {0};
    const char *given = getenv("HF_TOKEN") ? getenv("HF_TOKEN") : getenv("HUGGING_FACE_HUB_TOKEN");
    if (given && *given) {
        buffer_append_str(&token, str_from(given));
    } else {
        char *path = store_token_path();
        file_read_text(path, &token, &(struct error){0});
        free(path);
    }
    const char *start = buffer_str(&token).data;
    start += strspn(start, " \t\r\n");
    char *header = xformat("Authorization: Bearer %.*s", (int)strcspn(start, " \t\r\n"), start);
    struct curl_slist *headers = *start ? curl_slist_append(NULL, header) : NULL;
    free(header);
    buffer_free(&token);
    return headers;
}

static bool is_offline(void)
{
    const char *value = getenv("HF_HUB_OFFLINE");
    return value &&
           (!strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

static void set_common_options(CURL *curl)
{
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "roton/" ROTON_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L); /* curl keeps the token from other hosts */
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 20L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, 120L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
    const char *certificates = getenv("SSL_CERT_FILE"); /* the library, unlike the curl command, does not look */
    if (certificates && *certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
}

/* curl calls it about once a second even while nothing arrives. */
static int is_cancelled(void *watcher, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent)
{
    (void)total, (void)done, (void)to_send, (void)sent;
    return ((struct hub_watcher *)watcher)->cancelled;
}

struct hub_client *hub_client_new(const char *repository, struct hub_watcher *watcher, struct error *err)
{
    CURL *curl = is_offline() ? NULL : curl_easy_init();
    if (!curl) {
        error_set(err, ERROR_FAILED, "%s", is_offline() ? "HF_HUB_OFFLINE forbids a download" : "cannot start libcurl");
        return NULL;
    }
    set_common_options(curl);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_cancelled);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, watcher);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, (long)!watcher);
    const char *given = getenv("HF_ENDPOINT");
    char *endpoint = xstrdup(given && *given ? given : "https://huggingface.co");
    for (size_t length = strlen(endpoint); length && endpoint[length - 1] == '/'; length--)
        endpoint[length - 1] = '\0';
    struct hub_client client = {curl, endpoint, xstrdup(repository), read_token(), false, watcher};
    return xmemdup(&client, 1, sizeof client);
}

void hub_client_free(struct hub_client *client)
{
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    free(client->endpoint);
    free(client->repository);
    free(client);
}

void hub_client_report(struct hub_client *client, const struct listed_file *file, int64_t done)
{
    if (client->watcher)
        client->watcher->progress(client->watcher, file->path, file->hash, done, file->size);
}

static long status_of(CURL *curl)
{
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static void read_next_page(struct request *request, const char *links)
{
    const char *relation = strstr(links, "rel=\"next\"");
    const char *start = relation ? str_last_byte((struct str){links, (size_t)(relation - links)}, '<') : NULL;
    if (start)
        snprintf(request->next_page, sizeof request->next_page, "%.*s", (int)strcspn(start + 1, ">"), start + 1);
}

static bool is_hex(struct str text, size_t length)
{
    return text.length == length && strspn(text.data, "0123456789abcdef") == length;
}

static void read_description(struct request *request, const char *name, const char *value)
{
    bool linked_hash = !strcasecmp(name, "X-Linked-Etag"), linked_size = !strcasecmp(name, "X-Linked-Size");
    const char *quote = strchr(value, '"'), *start = quote ? quote + 1 : value;
    struct str hash = {start, strcspn(start, "\"")};
    if ((linked_hash || (!request->linked_hash && !strcasecmp(name, "ETag"))) && (is_hex(hash, 40) || is_hex(hash, 64)))
        snprintf(request->described.hash, sizeof request->described.hash, "%.*s", STR_ARGS(hash));
    if (linked_size || (!request->linked_size && !strcasecmp(name, "Content-Length")))
        request->described.size = strtoll(value, NULL, 10);
    request->linked_hash |= linked_hash;
    request->linked_size |= linked_size;
}

static size_t on_header(char *data, size_t unit, size_t count, void *context)
{
    struct request *request = context;
    char *name = xformat("%.*s", (int)(unit * count), data), *value = name + strcspn(name, ":");
    if (*value)
        *value++ = '\0';
    value += strspn(value, " ");
    value[strcspn(value, "\r\n")] = '\0';
    const char *reset = strstr(value, ";t=");
    if (!strcasecmp(name, "X-Error-Code"))
        snprintf(request->error_code, sizeof request->error_code, "%s", value);
    else if (!strcasecmp(name, "X-Repo-Commit"))
        snprintf(request->commit, sizeof request->commit, "%s", value);
    else if (!strcasecmp(name, "Link"))
        read_next_page(request, value);
    else if (!strcasecmp(name, "Retry-After"))
        request->wait_seconds = strtol(value, NULL, 10);
    else if (!strcasecmp(name, "RateLimit") && reset && status_of(request->curl) == 429)
        request->wait_seconds = strtol(reset + strlen(";t="), NULL, 10);
    else
        read_description(request, name, value);
    free(name);
    return unit * count;
}

static size_t on_body(char *data, size_t unit, size_t count, void *context)
{
    struct request *request = context;
    size_t size = unit * count;
    long status = status_of(request->curl);
    if (status != 200 && status != 206)
        return 0;
    if (!request->receiving && status == 200)
        request->offset = 0;
    request->receiving = true;
    if (request->offset + (int64_t)size > (request->size < 0 ? MAX_REPLY_BYTES : request->size))
        request->sink_failed = !failure(request->err, "the hub sent more bytes than it should have");
    else
        request->sink_failed = !request->sink(request->context, request->offset, data, size, request->err);
    request->offset += (int64_t)size;
    return request->sink_failed ? 0 : size;
}

enum outcome { DONE, REFUSED, WORTH_RETRYING };

static enum outcome explain_status(const struct request *request, long status)
{
    struct error *err = request->err;
    if (!strcmp(request->error_code, "GatedRepo"))
        error_set(err, ERROR_FAILED, "the repository is gated (HTTP %ld); accept its terms on the hub and set HF_TOKEN",
                  status);
    else if (status == 401 || status == 404)
        error_set(err, ERROR_NOT_FOUND,
                  "not found on the hub (HTTP %ld); check the name, or set HF_TOKEN for a private repository", status);
    else
        error_set(err, ERROR_FAILED, "the hub %s (HTTP %ld)", status < 500 ? "refused the request" : "failed", status);
    return status == 408 || status == 429 || status >= 500 ? WORTH_RETRYING : REFUSED;
}

static enum outcome try_once(struct hub_client *client, const char *url, struct request *request)
{
    char range[32], detail[CURL_ERROR_SIZE] = "";
    snprintf(range, sizeof range, "%lld-", (long long)request->offset);
    size_t length = strlen(client->endpoint);
    bool at_hub = !strncmp(url, client->endpoint, length) && url[length] == '/';
    request->receiving = false;
    request->wait_seconds = 0;
    request->error_code[0] = '\0';

    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, at_hub ? client->authorization : NULL);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->offset && request->size >= 0 ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);

    long status = request->status = status_of(curl);
    if (code == CURLE_ABORTED_BY_CALLBACK)
        error_set(request->err, ERROR_INTERRUPTED, "the download was cancelled");
    if (request->sink_failed || code == CURLE_ABORTED_BY_CALLBACK)
        return REFUSED;
    if (status >= 400)
        return explain_status(request, status);
    if (code == CURLE_OK && request->offset >= request->size)
        return DONE;
    const char *why = code == CURLE_OK ? "the reply ended early" : *detail ? detail : curl_easy_strerror(code);
    error_set(request->err, ERROR_FAILED, "%s %s: %s", status ? "lost the connection to" : "cannot reach",
              client->endpoint, why);
    return status || request->size >= 0 ? WORTH_RETRYING : REFUSED; /* a hub that never answered is not waited for */
}

/* Tries that get further than any before do not count towards the limit. */
static bool perform_with_retries(struct hub_client *client, const char *url, struct request *request)
{
    request->curl = client->curl;
    int64_t furthest = request->offset;
    for (int tries = 1;; tries++) {
        enum outcome outcome = try_once(client, url, request);
        if (request->size >= 0 && request->offset > furthest) {
            furthest = request->offset;
            tries = 1;
        }
        if (outcome != WORTH_RETRYING || tries == MAX_TRIES || request->wait_seconds > MAX_WAIT_SECONDS)
            return outcome == DONE;
        double seconds = request->wait_seconds > 0 ? (double)request->wait_seconds : 0.1 * (1 << tries);
        log_warning("%s; trying again in %.1f s", request->err->message, seconds);
        for (int tenths = (int)(seconds * 10); tenths > 0 && !(client->watcher && client->watcher->cancelled); tenths--)
            usleep(100000);
    }
}

/* The hub answers 401 to an expired token even for a public repository, which needs none. */
static bool perform(struct hub_client *client, const char *url, struct request *request)
{
    if (perform_with_retries(client, url, request))
        return true;
    if (request->status != 401 || !client->authorization)
        return false;
    curl_slist_free_all(client->authorization);
    client->authorization = NULL;
    log_warning("the hub refused your token (HF_TOKEN, or the one saved by a login), which may have expired; "
                "trying without it");
    return perform_with_retries(client, url, request);
}

static bool collect(void *context, int64_t offset, const void *data, size_t size, struct error *err)
{
    (void)err;
    if (!offset)
        buffer_free(context);
    buffer_append(context, data, size);
    return true;
}

/* Replaces `*url` with the next page's, or with NULL. */
static struct json_object *get_json(struct hub_client *client, char **url, enum json_type type, struct error *err)
{
    struct buffer body = {0};
    struct request request = {.sink = collect, .context = &body, .size = -1, .err = err};
    struct json_object *value = NULL;
    if (perform(client, *url, &request) &&
        !(json_parse(buffer_str(&body), &value, err) && json_object_is_type(value, type))) {
        error_set(err, ERROR_FAILED, "%s did not answer as a model hub does", client->endpoint);
        json_object_put(value);
        value = NULL;
    }
    buffer_free(&body);
    free(*url);
    *url = !strncmp(request.next_page, "http", 4) ? xstrdup(request.next_page) : NULL;
    return value;
}

static bool stays_inside(const char *path)
{
    char *wrapped = xformat("/%s/", path);
    bool inside = !strstr(wrapped, "//") && !strstr(wrapped, "/./") && !strstr(wrapped, "/../");
    free(wrapped);
    return inside;
}

/* A gated repository hides its large files' hashes, which then stay empty. */
static bool add_entry(struct listing *listing, struct json_object *entry, struct error *err)
{
    if (!str_equal(json_str(json_get(entry, "type")), STR("file")))
        return true;
    const char *path = json_str(json_get(entry, "path")).data;
    int64_t size = json_object_get_int64(json_get(entry, "size"));
    if (!path || !stays_inside(path) || size < 0 || size > MAX_FILE_BYTES)
        return failure(err, "the hub lists a file with an unusable path or size: %.200s", path ? path : "");
    struct json_object *large = json_get(entry, "lfs");
    struct str hash = json_str(json_get(large ? large : entry, "oid"));
    struct listed_file *file = listing_add(listing, path, size);
    if (is_hex(hash, large ? 64 : 40))
        memcpy(file->hash, hash.data, hash.length);
    return true;
}

/* Also gives the files' paths, without sizes or hashes. */
static bool pin_commit(struct hub_client *client, char *commit, struct listing *paths, struct error *err)
{
    char *url = xformat("%s/api/models/%s/revision/main", client->endpoint, client->repository);
    struct json_object *revision = get_json(client, &url, json_type_object, err),
                       *files = json_get(revision, "siblings");
    struct str sha = json_str(json_get(revision, "sha"));
    bool ok = revision && (is_hex(sha, COMMIT_LENGTH) || failure(err, "the hub names no commit for the main branch"));
    if (ok)
        memcpy(commit, sha.data, COMMIT_LENGTH + 1);
    for (size_t i = 0; json_object_is_type(files, json_type_array) && i < json_object_array_length(files); i++) {
        const char *path = json_str(json_get(json_object_array_get_idx(files, i), "rfilename")).data;
        if (path && stays_inside(path))
            listing_add(paths, path, 0);
    }
    json_object_put(revision);
    free(url);
    return ok;
}

static bool list_tree(struct hub_client *client, const char *revision, struct listing *listing, struct error *err)
{
    char *url = xformat("%s/api/models/%s/tree/%s?recursive=true", client->endpoint, client->repository, revision);
    bool ok = true;
    for (int page = 0; ok && url; page++) {
        struct json_object *entries = get_json(client, &url, json_type_array, err);
        ok = entries && (page < MAX_PAGES || failure(err, "the list of files has over %d pages", MAX_PAGES));
        for (size_t i = 0; ok && i < json_object_array_length(entries); i++)
            ok = add_entry(listing, json_object_array_get_idx(entries, i), err);
        json_object_put(entries);
    }
    free(url);
    return ok;
}

static bool request_file(struct hub_client *client, const char *revision, const char *path, struct request *request)
{
    struct buffer url = {0};
    buffer_printf(&url, "%s/%s/resolve/%s/", client->endpoint, client->repository, revision);
    for (const unsigned char *c = (const unsigned char *)path; *c; c++)
        buffer_printf(&url, (*c < 128 && isalnum(*c)) || strchr("/-._", *c) ? "%c" : "%%%02X", *c);
    bool ok = perform(client, url.data, request);
    buffer_free(&url);
    return ok;
}

/* Asks which commit the listed files come from. A mirror may list files that it does not serve, so a few are tried. */
static bool read_served_commit(struct hub_client *client, const struct listing *listing, char *commit,
                               struct error *err)
{
    for (size_t i = 0; i < MIN(listing->count, MAX_COMMIT_PROBES); i++) {
        struct request request = {.size = -1, .err = err};
        request_file(client, "main", listing->files[i].path, &request);
        if (is_hex(str_from(request.commit), COMMIT_LENGTH)) {
            memcpy(commit, request.commit, COMMIT_LENGTH + 1);
            break;
        }
    }
    return *commit || failure(err, "the hub names no commit for the main branch");
}

static bool was_not_found(const struct hub_client *client)
{
    return status_of(client->curl) == 404;
}

/* Some mirrors know a repository only by its branch, and some list no tree at all. The checksums still guard each file.
 */
static bool list_by_branch(struct hub_client *client, char *commit, struct listing *listing, struct listing *paths,
                           struct error *err)
{
    client->by_branch = true;
    listing_free(listing);
    if (!list_tree(client, "main", listing, err)) {
        if (!was_not_found(client) || !paths->count)
            return false;
        listing_free(listing);
        *listing = *paths;
        *paths = (struct listing){0};
    }
    return read_served_commit(client, listing, commit, err);
}

bool hub_client_list(struct hub_client *client, char commit[COMMIT_LENGTH + 1], struct listing *listing,
                     struct error *err)
{
    *commit = '\0';
    struct listing paths = {0};
    bool ok = (pin_commit(client, commit, &paths, err) && list_tree(client, commit, listing, err)) ||
              (was_not_found(client) && list_by_branch(client, commit, listing, &paths, err));
    listing_free(&paths);
    return ok;
}

bool hub_client_describe(struct hub_client *client, const char *commit, struct listed_file *file, struct error *err)
{
    struct request request = {.size = -1, .err = err};
    if (!request_file(client, client->by_branch ? "main" : commit, file->path, &request))
        return false;
    if (!request.described.hash[0] || request.described.size < 0 || request.described.size > MAX_FILE_BYTES)
        return failure(err, "the hub gives no checksum or size; for a gated repository, set HF_TOKEN");
    memcpy(file->hash, request.described.hash, sizeof file->hash);
    file->size = request.described.size;
    return true;
}

bool hub_client_fetch(struct hub_client *client, const char *commit, const struct listed_file *file, int64_t offset,
                      hub_sink *sink, void *context, struct error *err)
{
    struct request request = {.sink = sink, .context = context, .offset = offset, .size = file->size, .err = err};
    if (!client->by_branch) {
        bool ok = request_file(client, commit, file->path, &request);
        if (ok || !was_not_found(client))
            return ok;
        client->by_branch = true;
    }
    return request_file(client, "main", file->path, &request);
}
