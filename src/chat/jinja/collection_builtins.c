/* Filters and methods for lists and mappings. */
#include "base/alloc.h"
#include "chat/jinja/builtins.h"
#include "chat/jinja/operators.h"

static struct list self_items(const struct call *call)
{
    struct list items = value_as_list(call->sandbox, call->self);
    sandbox_charge(call->sandbox, items.count);
    return items;
}

static struct value follow_path(struct sandbox *sandbox, struct value item, struct value path)
{
    if (path.kind != VALUE_STRING)
        return value_item(sandbox, item, path);
    struct str names = path.text.bytes;
    for (size_t start = 0, end; start <= names.length; start = end + 1) {
        end = text_find(sandbox, path.text, start, STR("."));
        end = MIN(end, names.length);
        item = value_item(sandbox, item, value_name(str_slice(names, start, end)));
    }
    return item;
}

struct list attribute_of_each(const struct call *call, struct value attribute)
{
    struct list items = self_items(call), found = {0};
    for (size_t i = 0; i < items.count; i++)
        list_append(call->sandbox, &found,
                    value_is_given(attribute) ? follow_path(call->sandbox, items.items[i], attribute) : items.items[i]);
    return found;
}

/* A merge sort, since a comparison may fail, and must not jump out of the C library's. */
size_t *sorted_order(struct sandbox *sandbox, struct list keys, bool descending)
{
    size_t count = keys.count, *order = sandbox_alloc(sandbox, 2 * count, sizeof *order), *merged = order + count;
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        sandbox_charge(sandbox, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count), end = MIN(middle + width, count);
            for (size_t at = start, left = start, right = middle; at < end; at++) {
                bool take_left = right == end;
                if (left < middle && right < end) {
                    int sign = value_compare(sandbox, keys.items[order[left]], keys.items[order[right]]);
                    take_left = descending ? sign >= 0 : sign <= 0;
                }
                merged[at] = order[take_left ? left++ : right++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    return order;
}

/* What items are compared by: their `attribute`, in lower case unless `case_sensitive`. */
static struct list comparison_keys(const struct call *call, struct value case_sensitive, struct value attribute)
{
    struct list keys = attribute_of_each(call, attribute);
    for (size_t i = 0; i < keys.count && !value_is_true(case_sensitive); i++)
        if (keys.items[i].kind == VALUE_STRING)
            keys.items[i] = value_string(text_change_case(call->sandbox, keys.items[i].text, CASE_LOWER));
    return keys;
}

static struct list sorted_by(const struct call *call, struct list keys, bool descending)
{
    struct list items = self_items(call), sorted = {0};
    size_t *order = sorted_order(call->sandbox, keys, descending);
    for (size_t i = 0; i < items.count; i++)
        list_append(call->sandbox, &sorted, items.items[order[i]]);
    return sorted;
}

static struct value sort(const struct call *call)
{
    struct list keys =
        comparison_keys(call, call_argument(call, 1, "case_sensitive"), call_argument(call, 2, "attribute"));
    return value_list(sorted_by(call, keys, value_is_true(call_argument(call, 0, "reverse"))));
}

static struct value items(const struct call *call)
{
    if (call->self.kind == VALUE_UNDEFINED)
        return value_list((struct list){0});
    if (call->self.kind != VALUE_DICT)
        value_fail(call->sandbox, "list the items of", call->self);
    return value_list(dict_items(call->sandbox, call->self.dict));
}

static struct value sort_items(const struct call *call)
{
    struct call pairs = {.sandbox = call->sandbox, .self = items(call)};
    bool by_value = value_equal(call->sandbox, call_argument(call, 1, "by"), value_name(STR("value")));
    struct list keys = comparison_keys(&pairs, call_argument(call, 0, "case_sensitive"), value_int(by_value));
    return value_list(sorted_by(&pairs, keys, value_is_true(call_argument(call, 2, "reverse"))));
}

static struct list usual_keys(const struct call *call)
{
    return comparison_keys(call, call_argument(call, 0, "case_sensitive"), call_argument(call, 1, "attribute"));
}

/* The variant is true for the greatest. */
static struct value extreme(const struct call *call)
{
    return value_item(call->sandbox, value_list(sorted_by(call, usual_keys(call), call->variant)), value_int(0));
}

static struct value unique(const struct call *call)
{
    struct list all = self_items(call), keys = usual_keys(call);
    struct dict seen = {0};
    for (size_t i = 0; i < keys.count; i++)
        if (!dict_find(call->sandbox, &seen, keys.items[i]))
            dict_set(call->sandbox, &seen, keys.items[i], all.items[i]);
    return value_list(seen.values);
}

static struct value sum(const struct call *call)
{
    struct list terms = attribute_of_each(call, call_argument(call, 0, "attribute"));
    struct value total = call_argument(call, 1, "start");
    total = value_is_given(total) ? total : value_int(0);
    for (size_t i = 0; i < terms.count; i++)
        total = value_operate(call->sandbox, OPERATION_ADD, total, terms.items[i]);
    return total;
}

static struct value length(const struct call *call)
{
    bool string = call->self.kind == VALUE_STRING;
    return value_int((int64_t)(string ? text_character_count(call->sandbox, call->self.text)
                                      : value_as_list(call->sandbox, call->self).count));
}

static struct value to_list(const struct call *call)
{
    return value_list(value_as_list(call->sandbox, call->self));
}

static struct value as_sequence(const struct call *call)
{
    return call->self.kind == VALUE_STRING ? call->self : to_list(call);
}

/* The variant is the index. */
static struct value item_at(const struct call *call)
{
    return value_item(call->sandbox, as_sequence(call), value_int(call->variant));
}

static struct value reverse(const struct call *call)
{
    return value_slice(call->sandbox, as_sequence(call), value_none(), value_none(), value_int(-1));
}

/* Applies the filter or test named by the argument at `position`, with the arguments that follow it. */
static struct value apply_named(const struct call *call, size_t position, const struct builtin *(*find)(struct str),
                                struct value input)
{
    struct str name = value_as_text(call->sandbox, call->positional.items[position]).bytes;
    struct call inner = *call;
    inner.self = input;
    inner.positional = (struct list){call->positional.items + position + 1, call->positional.count - position - 1, 0};
    return call_builtin(find(name), name, inner);
}

static struct value map(const struct call *call)
{
    bool by_filter = call->positional.count > 0;
    struct list mapped = attribute_of_each(call, by_filter ? value_none() : call_argument(call, 0, "attribute"));
    struct value fallback = call_argument(call, SIZE_MAX, "default");
    for (size_t i = 0; i < mapped.count; i++)
        if (by_filter)
            mapped.items[i] = apply_named(call, 0, find_filter, mapped.items[i]);
        else if (mapped.items[i].kind == VALUE_UNDEFINED && value_is_given(fallback))
            mapped.items[i] = fallback;
    return value_list(mapped);
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static struct value select_items(const struct call *call)
{
    if (!value_is_true(call->self))
        return value_list((struct list){0});
    size_t test_position = call->variant & BY_ATTRIBUTE ? 1 : 0;
    struct list all = self_items(call), kept = {0};
    struct list inputs = attribute_of_each(call, test_position ? call_argument(call, 0, "attribute") : value_none());
    for (size_t i = 0; i < inputs.count; i++) {
        struct value verdict = inputs.items[i];
        if (test_position < call->positional.count)
            verdict = apply_named(call, test_position, find_test, verdict);
        if (value_is_true(verdict) != (call->variant & REJECT))
            list_append(call->sandbox, &kept, all.items[i]);
    }
    return value_list(kept);
}

const struct builtin collection_filters[] = {
    {"length", length, 0},
    {"count", length, 0},
    {"list", to_list, 0},
    {"items", items, 0},
    {"first", item_at, 0},
    {"last", item_at, -1},
    {"reverse", reverse, 0},
    {"sort", sort, 0},
    {"dictsort", sort_items, 0},
    {"min", extreme, false},
    {"max", extreme, true},
    {"unique", unique, 0},
    {"sum", sum, 0},
    {"map", map, 0},
    {"select", select_items, 0},
    {"reject", select_items, REJECT},
    {"selectattr", select_items, BY_ATTRIBUTE},
    {"rejectattr", select_items, BY_ATTRIBUTE | REJECT},
    {0},
};

static struct value get(const struct call *call)
{
    const struct value *found = dict_find(call->sandbox, call->self.dict, call_argument(call, 0, "key"));
    return found ? *found : call->positional.count > 1 ? call->positional.items[1] : value_none();
}

static struct value values(const struct call *call)
{
    return value_list(call->self.dict->values);
}

const struct builtin dict_methods[] = {
    {"get", get, 0}, {"items", items, 0}, {"keys", to_list, 0}, {"values", values, 0}, {0},
};
