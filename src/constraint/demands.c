#include "constraint/demands.h"

#include <math.h>

#include "base/alloc.h"
#include "base/utf8.h"

size_t json_length(struct json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

static void write_path(struct buffer *out, const struct place *place)
{
    if (place->outer) {
        write_path(out, place->outer);
        buffer_append_char(out, '.');
    }
    buffer_append(out, place->name.data, MIN(place->name.length, 64));
}

void schema_cannot_enforce(const struct schema_source *source, const char *keyword)
{
    if (!source->strict)
        return;
    struct buffer *where = &source->sandbox->scratch;
    buffer_truncate(where, 0);
    buffer_printf(where, "%s", source->subject);
    if (source->place) {
        buffer_printf(where, ", property '");
        write_path(where, source->place);
        buffer_append_char(where, '\'');
    }
    sandbox_fail(source->sandbox, "%s: this '%s' cannot be enforced strictly", where->data, keyword);
}

static struct json_object *follow_reference(const struct schema_source *source, struct str reference)
{
    struct json_object *target = NULL;
    if (!str_starts_with(reference, STR("#")) || json_pointer_get(source->root, reference.data + 1, &target))
        schema_cannot_enforce(source, "$ref");
    return target;
}

struct demands demands_with(const struct schema_source *source, struct demands demands, struct json_object *schema)
{
    demands.impossible |= json_object_is_type(schema, json_type_boolean) && !json_object_get_boolean(schema);
    if (!json_object_is_type(schema, json_type_object))
        return demands;
    struct json_object **schemas = sandbox_alloc(source->sandbox, demands.count + 1, sizeof *schemas);
    for (size_t i = 0; i < demands.count; i++) {
        schemas[i] = demands.schemas[i];
        if (schemas[i] == schema)
            return demands;
    }
    demands.schemas = schemas;
    schemas[demands.count++] = schema;

    sandbox_enter(source->sandbox);
    struct json_object *reference = json_get(schema, "$ref"), *all = json_get(schema, "allOf");
    if (reference)
        demands = demands_with(source, demands, follow_reference(source, json_str(reference)));
    for (size_t i = 0; i < json_length(all); i++)
        demands = demands_with(source, demands, json_object_array_get_idx(all, i));
    sandbox_leave(source->sandbox);
    return demands;
}

struct demands demands_of_property(const struct schema_source *source, struct demands demands, const char *name)
{
    sandbox_charge(source->sandbox, demands.count);
    struct demands inner = {0};
    for (size_t i = 0; i < demands.count; i++) {
        struct json_object *own = name ? json_get(json_get(demands.schemas[i], "properties"), name) : NULL;
        inner = demands_with(source, inner, own ? own : json_get(demands.schemas[i], "additionalProperties"));
    }
    return inner;
}

/* Older drafts list the first items under `items`, and the rest under `additionalItems`. */
static bool has_old_prefix(struct json_object *schema)
{
    return json_object_is_type(json_get(schema, "items"), json_type_array);
}

static struct json_object *prefix_of(struct json_object *schema)
{
    return json_get(schema, has_old_prefix(schema) ? "items" : "prefixItems");
}

struct demands demands_of_item(const struct schema_source *source, struct demands demands, size_t index)
{
    struct demands inner = {0};
    for (size_t i = 0; i < demands.count; i++) {
        struct json_object *schema = demands.schemas[i], *prefix = prefix_of(schema);
        struct json_object *rest = json_get(schema, has_old_prefix(schema) ? "additionalItems" : "items");
        inner =
            demands_with(source, inner, index < json_length(prefix) ? json_object_array_get_idx(prefix, index) : rest);
    }
    return inner;
}

size_t demands_prefix_length(struct demands demands)
{
    size_t length = 0;
    for (size_t i = 0; i < demands.count; i++)
        length = MAX(length, json_length(prefix_of(demands.schemas[i])));
    return length;
}

struct json_object *demands_keyword(struct demands demands, const char *keyword)
{
    struct json_object *value = NULL;
    for (size_t i = 0; !value && i < demands.count; i++)
        value = json_get(demands.schemas[i], keyword);
    return value;
}

static unsigned named_types(struct json_object *type)
{
    unsigned types = str_equal(json_str(type), STR("number")) ? TYPE_INTEGER | TYPE_FRACTION : 0;
    types |= str_equal(json_str(type), STR("integer")) ? TYPE_INTEGER : 0;
    for (enum json_type each = json_type_null; each <= json_type_string; each++)
        types |= (unsigned)str_equal(json_str(type), str_from(json_type_to_name(each))) << each;
    for (size_t i = 0; i < json_length(type); i++)
        types |= named_types(json_object_array_get_idx(type, i));
    return types;
}

unsigned demands_types(struct demands demands)
{
    unsigned types = demands.impossible ? 0 : TYPE_ANY;
    for (size_t i = 0; i < demands.count; i++) {
        unsigned named = named_types(json_get(demands.schemas[i], "type"));
        types &= named ? named : TYPE_ANY;
    }
    return types;
}

/* NaN for anything but a number. */
static long double number_of(struct json_object *value)
{
    if (json_object_is_type(value, json_type_int))
        return json_object_get_int64(value);
    return json_object_is_type(value, json_type_double) ? json_object_get_double(value) : NAN;
}

struct bounds demands_bounds(struct demands demands, const char *min_keyword, const char *max_keyword)
{
    struct bounds bounds = {0, UNBOUNDED};
    for (size_t i = 0; i < demands.count; i++) {
        long double min = number_of(json_get(demands.schemas[i], min_keyword));
        long double max = number_of(json_get(demands.schemas[i], max_keyword));
        if (min > 0)
            bounds.min = MAX(bounds.min, (uint64_t)MIN(min, INT32_MAX));
        if (max >= 0 && max < INT32_MAX) /* no reply is longer */
            bounds.max = MIN(bounds.max, (uint64_t)max);
    }
    return bounds;
}

/* `sign` is 1 for a lower bound, and -1 for an upper one. Draft 4 makes the exclusive keyword a flag on the other. */
static void tighten(struct json_object *inclusive, struct json_object *exclusive, int sign, long double *bound,
                    bool *excluded)
{
    bool flagged = json_object_is_type(exclusive, json_type_boolean) && json_object_get_boolean(exclusive);
    long double closed = number_of(inclusive), open = flagged ? closed : number_of(exclusive);
    if (sign * closed > sign * *bound) {
        *bound = closed;
        *excluded = false;
    }
    if (sign * open >= sign * *bound) {
        *bound = open;
        *excluded = true;
    }
}

struct number_range demands_range(struct demands demands)
{
    struct number_range range = {.min = -INFINITY, .max = INFINITY};
    for (size_t i = 0; i < demands.count; i++) {
        struct json_object *schema = demands.schemas[i];
        tighten(json_get(schema, "minimum"), json_get(schema, "exclusiveMinimum"), 1, &range.min, &range.min_excluded);
        tighten(json_get(schema, "maximum"), json_get(schema, "exclusiveMaximum"), -1, &range.max, &range.max_excluded);
    }
    return range;
}

bool demands_require(const struct schema_source *source, struct demands demands, const char *name)
{
    for (size_t i = 0; i < demands.count; i++) {
        struct json_object *required = json_get(demands.schemas[i], "required");
        sandbox_charge(source->sandbox, json_length(required) / 8);
        for (size_t j = 0; j < json_length(required); j++)
            if (str_equal(json_str(json_object_array_get_idx(required, j)), str_from(name)))
                return true;
    }
    return false;
}

bool demands_invite_others(struct demands demands)
{
    return !demands_keyword(demands, "properties") || demands_keyword(demands, "additionalProperties");
}

static bool same_value(struct json_object *a, struct json_object *b)
{
    return number_of(a) == number_of(b) || json_object_equal(a, b);
}

/* Whether some `enum` or `const` lacks `value`, which is known to be in the `enum` of `listing`. */
static bool is_unlisted(const struct schema_source *source, struct demands demands, const struct json_object *listing,
                        struct json_object *value)
{
    for (size_t i = 0; i < demands.count; i++) {
        struct json_object *constant, *list = json_get(demands.schemas[i], "enum");
        if (json_object_object_get_ex(demands.schemas[i], "const", &constant) && !same_value(constant, value))
            return true;
        bool found = !list || demands.schemas[i] == listing;
        for (size_t j = 0; !found && j < json_length(list); j++) {
            sandbox_charge(source->sandbox, 1);
            found = same_value(json_object_array_get_idx(list, j), value);
        }
        if (!found)
            return true;
    }
    return false;
}

/* Judges by type, bounds and listed values alone. */
static bool may_satisfy(const struct schema_source *source, struct demands demands, const struct json_object *listing,
                        struct json_object *value)
{
    sandbox_charge(source->sandbox, 4 * demands.count);
    long double number = number_of(value);
    unsigned type = number == floorl(number) ? TYPE_INTEGER : 1u << json_object_get_type(value);
    if (!(demands_types(demands) & type) || (!isnan(number) && !number_in_range(demands_range(demands), number)))
        return false;
    struct str text = json_str(value);
    struct bounds bounds = demands_bounds(demands, "minLength", "maxLength");
    size_t length = 0;
    for (size_t i = 0; i < text.length; i++)
        length += !utf8_is_continuation(text.data[i]);
    return (!text.data || (length >= bounds.min && length <= bounds.max)) &&
           !is_unlisted(source, demands, listing, value);
}

struct json_values demands_values(const struct schema_source *source, struct demands demands)
{
    struct json_values values = {0};
    for (size_t i = 0; !values.items && i < demands.count; i++) {
        struct json_object *schema = demands.schemas[i], *constant, *list = json_get(schema, "enum");
        bool single = !list && json_object_object_get_ex(schema, "const", &constant);
        if (!single && !list)
            continue;
        size_t count = single ? 1 : json_length(list);
        values.items = sandbox_alloc(source->sandbox, count, sizeof *values.items);
        for (size_t j = 0; j < count; j++) {
            struct json_object *value = single ? constant : json_object_array_get_idx(list, j);
            if (may_satisfy(source, demands, schema, value))
                values.items[values.count++] = value;
        }
    }
    return values;
}

static bool ranges_apart(struct number_range low, struct number_range high)
{
    return low.max < high.min || (low.max == high.min && (low.max_excluded || high.min_excluded));
}

static bool exclude_by_value(const struct schema_source *source, struct demands written, struct demands other,
                             unsigned types)
{
    struct json_values values = demands_values(source, written);
    for (size_t i = 0; i < values.count; i++)
        if (may_satisfy(source, other, NULL, values.items[i]))
            return false;
    struct number_range a = demands_range(written), b = demands_range(other);
    bool numbers_apart = ranges_apart(a, b) || ranges_apart(b, a);
    return values.items || !(numbers_apart ? types & ~(TYPE_INTEGER | TYPE_FRACTION) : types);
}

static unsigned shared_types(struct demands a, struct demands b)
{
    return demands_types(a) & demands_types(b);
}

static bool names_property(struct demands demands, const char *name)
{
    for (size_t i = 0; i < demands.count; i++)
        if (json_get(json_get(demands.schemas[i], "properties"), name))
            return true;
    return false;
}

static bool exclude_by_property(const struct schema_source *source, struct demands written, struct demands other,
                                const char *name)
{
    bool required = demands_require(source, written, name), needed = demands_require(source, other, name);
    if (!required && !names_property(written, name) && !demands_invite_others(written))
        return needed;
    struct demands a = demands_of_property(source, written, name), b = demands_of_property(source, other, name);
    return (required || needed) && exclude_by_value(source, a, b, shared_types(a, b));
}

bool demands_exclude(const struct schema_source *source, struct demands written, struct demands other)
{
    unsigned types = shared_types(written, other);
    for (size_t i = 0; types & TYPE_OBJECT && i < written.count + other.count; i++) {
        struct json_object *schema = i < written.count ? written.schemas[i] : other.schemas[i - written.count];
        struct json_object *required = json_get(schema, "required");
        for (size_t j = 0; j < json_length(required); j++) {
            const char *name = json_str(json_object_array_get_idx(required, j)).data;
            if (name && exclude_by_property(source, written, other, name))
                types &= ~TYPE_OBJECT;
        }
    }
    return !types || exclude_by_value(source, written, other, types);
}
