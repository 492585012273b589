/* What several JSON Schemas demand of one value, with `$ref` and `allOf` written out. */
#pragma once

#include "base/json.h"
#include "constraint/number.h"

enum {
    TYPE_NULL = 1 << json_type_null,
    TYPE_BOOLEAN = 1 << json_type_boolean,
    TYPE_FRACTION = 1 << json_type_double,
    TYPE_INTEGER = 1 << json_type_int,
    TYPE_OBJECT = 1 << json_type_object,
    TYPE_ARRAY = 1 << json_type_array,
    TYPE_STRING = 1 << json_type_string,
    TYPE_ANY = 2 * TYPE_STRING - 1,
};

/* The way from the root to the value, for messages. */
struct place {
    const struct place *outer;
    struct str name;
};

/* One schema that is being compiled. */
struct schema_source {
    struct sandbox *sandbox;
    struct json_object *root;
    const char *subject; /* such as "the tool 'read'" */
    bool strict;
    const struct place *place;
};

/* Fails if the source is strict. Otherwise the caller goes on without the keyword. */
void schema_cannot_enforce(const struct schema_source *source, const char *keyword);

/* Zero-initialised allows anything. Adding to a copy leaves the original alone. */
struct demands {
    struct json_object **schemas; /* all hold at once */
    size_t count;
    bool impossible; /* one of them is `false` */
};

/* `schema` may be NULL. */
struct demands demands_with(const struct schema_source *source, struct demands demands, struct json_object *schema);
/* `name` is NULL for the properties that no schema names. */
struct demands demands_of_property(const struct schema_source *source, struct demands demands, const char *name);
struct demands demands_of_item(const struct schema_source *source, struct demands demands, size_t index);

/* The first schema's that has the keyword, or NULL. */
struct json_object *demands_keyword(struct demands demands, const char *keyword);

unsigned demands_types(struct demands demands);
struct bounds demands_bounds(struct demands demands, const char *min_keyword, const char *max_keyword);
struct number_range demands_range(struct demands demands);
/* How many items have schemas of their own. */
size_t demands_prefix_length(struct demands demands);
bool demands_require(const struct schema_source *source, struct demands demands, const char *name);
/* Whether properties that no schema names get written. Where some are named, a schema must ask for that. */
bool demands_invite_others(struct demands demands);

struct json_values {
    struct json_object **items;
    size_t count;
};

/* The values that `enum` and `const` leave. `items` is NULL if there is neither. */
struct json_values demands_values(const struct schema_source *source, struct demands demands);

/* Whether it is evident that nothing written for `written` satisfies `other`. */
bool demands_exclude(const struct schema_source *source, struct demands written, struct demands other);

/* 0 for anything but an array. */
size_t json_length(struct json_object *array);
