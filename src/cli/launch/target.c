#include "cli/launch/target.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/json.h"
#include "base/log.h"

enum { TIMEOUT_SECONDS = 10, MAX_RESPONSE = 1 << 20 };

static size_t collect(char *data, size_t size, size_t count, void *context)
{
    struct buffer *body = context;
    buffer_append(body, data, size * count);
    return body->length > MAX_RESPONSE ? 0 : size * count;
}

static bool fetch(const struct target *target, const char *path, long *status, struct buffer *body, struct error *err)
{
    CURL *curl = curl_easy_init();
    if (!curl)
        return failure(err, "cannot start libcurl");
    char *url = xformat("%s%s", target->url, path);
    buffer_truncate(body, 0);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, target->api_key);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, body);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, status);
    curl_easy_cleanup(curl);
    free(url);
    if (code == CURLE_OK)
        return true;
    return failure_as(err, code == CURLE_COULDNT_CONNECT ? ERROR_NOT_FOUND : ERROR_FAILED, "cannot reach %s: %s",
                      target->url, curl_easy_strerror(code));
}

static bool await_loading(const struct target *target, struct buffer *body, struct error *err)
{
    long status;
    for (bool told = false; fetch(target, "/health", &status, body, err); told = true) {
        if (status != 503 || !strstr(buffer_str(body).data, "\"loading\""))
            return true;
        if (!told)
            log_info("Waiting for the server at %s to load its model", target->url);
        sleep(1);
    }
    return false;
}

static bool read_model(struct target *target, long status, struct str body, struct error *err)
{
    if (status == 401)
        return failure(err, "the server at %s wants its key; give it with --api-key or ROTON_API_KEY", target->url);
    struct json_object *list, *model = NULL;
    if (json_parse(body, &list, err))
        json_pointer_get(list, "/data/0", &model);
    const char *name = json_str(json_get(model, "id")).data;
    target->context = json_object_get_int(json_get(model, "max_model_len"));
    if (name && target->context > 0)
        target->model = xstrdup(name);
    json_object_put(list);
    return target->model ||
           failure(err, "what answers at %s is no Roton server that is ready; give another --port", target->url);
}

bool target_probe(struct target *target, struct error *err)
{
    struct buffer body = {0};
    long status;
    bool found = await_loading(target, &body, err) && fetch(target, "/v1/models", &status, &body, err) &&
                 read_model(target, status, buffer_str(&body), err);
    buffer_free(&body);
    return found;
}
