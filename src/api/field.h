/* Reading a request's JSON. The first fault is kept, with the path of its field, and reading goes on harmlessly, so
 * an adapter checks once at the end. Null is the same as absent. */
#pragma once

#include "base/json.h"

struct field_fault {
    bool found;
    struct error error;
    char path[160]; /* such as "messages[2].content"; empty when no one field is at fault */
};

/* Its parent must outlive it. */
struct field {
    struct json_object *value;
    struct field_fault *fault;
    const struct field *parent;
    const char *key; /* NULL for an item of an array */
    size_t index;
};

struct field field_member(const struct field *object, const char *key);
struct field field_item(const struct field *array, size_t index);
size_t field_count(const struct field *array);

static inline bool field_has_type(const struct field *field, enum json_type type)
{
    return json_object_is_type(field->value, type);
}

/* The rest take a member of `field`, or with a NULL key `field` itself. */

/* The format completes a sentence that begins with the path. */
PRINTF_LIKE(3) void field_fail(const struct field *field, const char *key, const char *format, ...);
/* Takes over an error from elsewhere. */
void field_blame(const struct field *field, const char *key, const struct error *error);

/* Empty when absent. Ends in a NUL. */
struct str field_text(const struct field *field, const char *key);
struct str field_required_text(const struct field *field, const char *key);
/* Whether it is this string. Never a fault. */
bool field_is(const struct field *field, const char *key, const char *word);

struct json_object *field_object(const struct field *field, const char *key);
bool field_bool(const struct field *field, const char *key, bool fallback);

/* These leave `value` alone, and return false, unless it is given and good. A `max` of INT_MAX clamps. */
bool field_int(const struct field *field, const char *key, int min, int max, int *value);
bool field_float(const struct field *field, const char *key, double min, double max, float *value);
