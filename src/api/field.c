#include "api/field.h"

#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/alloc.h"

static struct field resolve(const struct field *field, const char *key)
{
    return key ? field_member(field, key) : *field;
}

static void write_path(const struct field *field, struct buffer *path)
{
    if (!field->parent)
        return;
    write_path(field->parent, path);
    if (field->key)
        buffer_printf(path, "%s%s", path->length ? "." : "", field->key);
    else
        buffer_printf(path, "[%zu]", field->index);
}

static void record(const struct field *field, const char *key, const char *joint, const struct error *error)
{
    struct field_fault *fault = field->fault;
    if (fault->found)
        return;
    struct buffer path = {0};
    write_path(key ? &(struct field){.parent = field, .key = key} : field, &path);
    snprintf(fault->path, sizeof fault->path, "%s", buffer_str(&path).data);
    error_set(&fault->error, error->kind, "%s%s%s", path.length ? fault->path : "the request body", joint,
              error->message);
    fault->found = true;
    buffer_free(&path);
}

void field_fail(const struct field *field, const char *key, const char *format, ...)
{
    struct error error = {.kind = ERROR_INVALID};
    va_list args;
    va_start(args, format);
    vsnprintf(error.message, sizeof error.message, format, args);
    va_end(args);
    record(field, key, " ", &error);
}

void field_blame(const struct field *field, const char *key, const struct error *error)
{
    record(field, key, ": ", error);
}

/* False when it is absent, too. */
static bool expect(const struct field *field, enum json_type type, const char *description)
{
    if (field->value && !field_has_type(field, type))
        field_fail(field, NULL, "must be %s", description);
    return field_has_type(field, type);
}

struct field field_member(const struct field *object, const char *key)
{
    expect(object, json_type_object, "an object");
    return (struct field){.value = json_get(object->value, key), .fault = object->fault, .parent = object, .key = key};
}

struct field field_item(const struct field *array, size_t index)
{
    struct json_object *value = json_object_array_get_idx(array->value, index);
    return (struct field){.value = value, .fault = array->fault, .parent = array, .index = index};
}

size_t field_count(const struct field *array)
{
    bool readable = expect(array, json_type_array, "an array") && !array->fault->found;
    return readable ? json_object_array_length(array->value) : 0;
}

struct str field_text(const struct field *field, const char *key)
{
    struct field text = resolve(field, key);
    return expect(&text, json_type_string, "a string") ? json_str(text.value) : STR("");
}

struct str field_required_text(const struct field *field, const char *key)
{
    struct str text = field_text(field, key);
    if (!text.length)
        field_fail(field, key, "is required");
    return text;
}

bool field_is(const struct field *field, const char *key, const char *word)
{
    struct str text = json_str(key ? json_get(field->value, key) : field->value);
    return text.data && str_equal(text, str_from(word));
}

struct json_object *field_object(const struct field *field, const char *key)
{
    struct field object = resolve(field, key);
    return expect(&object, json_type_object, "an object") ? object.value : NULL;
}

bool field_bool(const struct field *field, const char *key, bool fallback)
{
    struct field flag = resolve(field, key);
    return expect(&flag, json_type_boolean, "true or false") ? json_object_get_boolean(flag.value) : fallback;
}

/* NaN, which no range holds, for what is no number. */
static double number_of(const struct field *field)
{
    bool numeric = field_has_type(field, json_type_int) || field_has_type(field, json_type_double);
    return numeric ? json_object_get_double(field->value) : NAN;
}

bool field_int(const struct field *field, const char *key, int min, int max, int *value)
{
    struct field given = resolve(field, key);
    double number = number_of(&given);
    if (number == floor(number) && number >= min && (number <= max || max == INT_MAX)) {
        *value = (int)MIN(number, max);
        return true;
    }
    if (given.value && max == INT_MAX)
        field_fail(&given, NULL, "must be a whole number, at least %d", min);
    else if (given.value)
        field_fail(&given, NULL, "must be a whole number from %d to %d", min, max);
    return false;
}

bool field_float(const struct field *field, const char *key, double min, double max, float *value)
{
    struct field given = resolve(field, key);
    double number = number_of(&given);
    if (number >= min && number <= max) {
        *value = (float)number;
        return true;
    }
    if (given.value)
        field_fail(&given, NULL, "must be a number from %g to %g", min, max);
    return false;
}
