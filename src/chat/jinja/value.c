#include "chat/jinja/value.h"

#include "base/alloc.h"
#include "base/utf8.h"

struct value value_new_dict(struct sandbox *sandbox)
{
    return (struct value){.kind = VALUE_DICT, .dict = sandbox_alloc(sandbox, 1, sizeof(struct dict))};
}

static struct value dict_from_json(struct sandbox *sandbox, struct json_object *json)
{
    struct value dict = value_new_dict(sandbox);
    json_object_object_foreach(json, key, member)
    {
        list_append(sandbox, &dict.dict->keys, value_string(text_plain(sandbox, str_from(key))));
        list_append(sandbox, &dict.dict->values, value_from_json(sandbox, member));
    }
    return dict;
}

struct value value_from_json(struct sandbox *sandbox, struct json_object *json)
{
    struct value value = {.kind = VALUE_LIST};
    switch (json_object_get_type(json)) {
    case json_type_null:
        return value_none();
    case json_type_boolean:
        return value_bool(json_object_get_boolean(json));
    case json_type_int:
        value = value_int(json_object_get_int64(json));
        value.clamped = value.integer == INT64_MAX ? json_object_get_uint64(json) : 0;
        return value;
    case json_type_double:
        return value_float(json_object_get_double(json));
    case json_type_string:
        return value_string(text_plain(sandbox, json_str(json)));
    case json_type_object:
        return dict_from_json(sandbox, json);
    case json_type_array:
        for (size_t i = 0; i < json_object_array_length(json); i++)
            list_append(sandbox, &value.list, value_from_json(sandbox, json_object_array_get_idx(json, i)));
    }
    return value;
}

void list_append(struct sandbox *sandbox, struct list *list, struct value item)
{
    list->items = sandbox_grow(sandbox, list->items, list->count, &list->capacity, sizeof item);
    list->items[list->count++] = item;
}

struct value *dict_find(struct sandbox *sandbox, const struct dict *dict, struct value key)
{
    for (size_t i = 0; i < dict->keys.count; i++)
        if (value_equal(sandbox, dict->keys.items[i], key))
            return &dict->values.items[i];
    return NULL;
}

void dict_set(struct sandbox *sandbox, struct dict *dict, struct value key, struct value value)
{
    struct value *slot = dict_find(sandbox, dict, key);
    if (slot) {
        *slot = value;
        return;
    }
    list_append(sandbox, &dict->keys, key);
    list_append(sandbox, &dict->values, value);
}

struct list dict_items(struct sandbox *sandbox, const struct dict *dict)
{
    struct list items = {0};
    for (size_t i = 0; i < dict->keys.count; i++) {
        struct value pair = {.kind = VALUE_TUPLE};
        list_append(sandbox, &pair.list, dict->keys.items[i]);
        list_append(sandbox, &pair.list, dict->values.items[i]);
        list_append(sandbox, &items, pair);
    }
    return items;
}

bool value_is_true(struct value value)
{
    if (value_is_integer(value))
        return value.integer != 0;
    if (value_is_list(value))
        return value.list.count != 0;
    return value.kind == VALUE_FLOAT    ? value.real != 0
           : value.kind == VALUE_STRING ? value.text.bytes.length != 0
           : value.kind == VALUE_DICT   ? value.dict->keys.count != 0
                                        : value_is_given(value);
}

static bool lists_equal(struct sandbox *sandbox, struct list a, struct list b)
{
    bool equal = a.count == b.count;
    for (size_t i = 0; equal && i < a.count; i++)
        equal = value_equal(sandbox, a.items[i], b.items[i]);
    return equal;
}

static bool dicts_equal(struct sandbox *sandbox, const struct dict *a, const struct dict *b)
{
    bool equal = a->keys.count == b->keys.count;
    for (size_t i = 0; equal && i < a->keys.count; i++) {
        const struct value *other = dict_find(sandbox, b, a->keys.items[i]);
        equal = other && value_equal(sandbox, a->values.items[i], *other);
    }
    return equal;
}

static void charge_comparison(struct sandbox *sandbox, struct str a, struct str b)
{
    sandbox_charge(sandbox, MIN(a.length, b.length) / 64);
}

bool value_equal(struct sandbox *sandbox, struct value a, struct value b)
{
    sandbox_enter(sandbox);
    bool equal;
    if (value_is_number(a) && value_is_number(b)) {
        equal = value_compare(sandbox, a, b) == 0;
    } else if (a.kind != b.kind) {
        equal = false;
    } else if (a.kind == VALUE_STRING) {
        charge_comparison(sandbox, a.text.bytes, b.text.bytes);
        equal = str_equal(a.text.bytes, b.text.bytes);
    } else if (value_is_list(a)) {
        equal = lists_equal(sandbox, a.list, b.list);
    } else if (a.kind == VALUE_DICT) {
        equal = dicts_equal(sandbox, a.dict, b.dict);
    } else {
        equal = !value_is_given(a) || (a.kind == VALUE_NAMESPACE && a.dict == b.dict);
    }
    sandbox_leave(sandbox);
    return equal;
}

static int compare_lists(struct sandbox *sandbox, struct list a, struct list b)
{
    sandbox_enter(sandbox);
    int order = 0;
    for (size_t i = 0; !order && i < a.count && i < b.count; i++)
        order = value_equal(sandbox, a.items[i], b.items[i]) ? 0 : value_compare(sandbox, a.items[i], b.items[i]);
    sandbox_leave(sandbox);
    return order ? order : (a.count > b.count) - (a.count < b.count);
}

int value_compare(struct sandbox *sandbox, struct value a, struct value b)
{
    if (value_is_integer(a) && value_is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (value_is_list(a) && value_is_list(b))
        return compare_lists(sandbox, a.list, b.list);
    if (a.kind == VALUE_STRING) {
        charge_comparison(sandbox, a.text.bytes, value_as_text(sandbox, b).bytes);
        return str_compare(a.text.bytes, b.text.bytes);
    }
    double x = value_as_float(sandbox, a), y = value_as_float(sandbox, b);
    return x == y ? 0 : x < y ? -1 : 1;
}

int64_t value_as_int(struct sandbox *sandbox, struct value value)
{
    if (!value_is_integer(value))
        value_fail(sandbox, "use as an integer", value);
    return value.integer;
}

double value_as_float(struct sandbox *sandbox, struct value value)
{
    if (!value_is_number(value))
        value_fail(sandbox, "use as a number", value);
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

struct text value_as_text(struct sandbox *sandbox, struct value value)
{
    if (value.kind != VALUE_STRING)
        value_fail(sandbox, "use as a string", value);
    return value.text;
}

struct list value_as_list(struct sandbox *sandbox, struct value value)
{
    if (value_is_list(value))
        return value.list;
    if (value.kind == VALUE_DICT)
        return value.dict->keys;
    if (value.kind == VALUE_UNDEFINED)
        return (struct list){0};
    if (value.kind != VALUE_STRING)
        value_fail(sandbox, "loop over", value);
    struct list characters = {0};
    struct str bytes = value.text.bytes;
    for (size_t at = 0, length; at < bytes.length; at += length) {
        length = utf8_decode(str_slice(bytes, at, bytes.length), &(int32_t){0});
        list_append(sandbox, &characters, value_string(text_slice(value.text, at, at + length)));
    }
    return characters;
}

void value_fail(struct sandbox *sandbox, const char *action, struct value value)
{
    static const char *const kinds[] = {
        "an undefined value", "none",        "a boolean", "an integer", "a float",   "a string", "a list", "a tuple",
        "a mapping",          "a namespace", "a loop",    "a macro",    "a function"};
    if (value.kind == VALUE_UNDEFINED && value.missing.length)
        sandbox_fail(sandbox, "'%.*s' is undefined", (int)MIN(value.missing.length, 80), value.missing.data);
    sandbox_fail(sandbox, "cannot %s %s", action, kinds[value.kind]);
}
