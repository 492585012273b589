#include "base/json.h"

#include <limits.h>

#include "base/file.h"

bool json_parse(struct str text, struct json_object **value, struct error *err)
{
    *value = NULL;
    if (text.length >= INT_MAX)
        return failure_as(err, ERROR_INVALID, "JSON text is larger than 2 GB");
    struct json_tokener *parser = json_tokener_new_ex(JSON_MAX_DEPTH);
    if (!parser)
        return failure(err, "out of memory");
    *value = json_tokener_parse_ex(parser, text.data, (int)text.length);
    size_t end = json_tokener_get_parse_end(parser);
    if (json_tokener_get_error(parser) == json_tokener_continue)
        *value = json_tokener_parse_ex(parser, "", 1); /* a bare number ends only at the NUL */
    enum json_tokener_error status = json_tokener_get_error(parser);
    json_tokener_free(parser);

    if (status == json_tokener_success && end == text.length)
        return true;
    json_object_put(*value);
    *value = NULL;
    if (status == json_tokener_error_depth)
        return failure_as(err, ERROR_INVALID, "JSON is nested deeper than %d levels", JSON_MAX_DEPTH);
    return failure_as(err, ERROR_INVALID, "invalid JSON at byte %zu: %s", end,
                      status == json_tokener_success ? "text after the value" : json_tokener_error_desc(status));
}

struct json_object *json_read_file(const char *path, struct error *err)
{
    struct buffer text = {0};
    if (!file_read_text(path, &text, err))
        return NULL;
    struct json_object *value;
    bool parsed = json_parse(buffer_str(&text), &value, err);
    buffer_free(&text);
    if (parsed && json_object_is_type(value, json_type_object))
        return value;
    json_object_put(value);
    error_set(err, ERROR_FAILED, "%s: %s", path, parsed ? "expected a JSON object" : err->message);
    return NULL;
}

struct json_object *json_get(struct json_object *object, const char *key)
{
    struct json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

struct str json_str(struct json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (struct str){0};
    return (struct str){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}
