#include "chat/jinja/operators.h"

#include <math.h>

#include "base/alloc.h"
#include "base/utf8.h"
#include "chat/jinja/builtins.h"
#include "chat/jinja/print.h"

static bool contains(struct sandbox *sandbox, struct value container, struct value item)
{
    if (container.kind == VALUE_STRING)
        return text_find(sandbox, container.text, 0, value_as_text(sandbox, item).bytes) != SIZE_MAX;
    struct list items = value_as_list(sandbox, container);
    for (size_t i = 0; i < items.count; i++)
        if (value_equal(sandbox, items.items[i], item))
            return true;
    return false;
}

static struct value concatenate(struct sandbox *sandbox, struct value a, struct value b)
{
    if (a.kind == VALUE_STRING) {
        text_append(sandbox, &a.text, value_as_text(sandbox, b));
        return a;
    }
    if (b.kind != a.kind)
        value_fail(sandbox, "add to a list", b);
    a.list.capacity = 0; /* so that the first append copies it */
    for (size_t i = 0; i < b.list.count; i++)
        list_append(sandbox, &a.list, b.list.items[i]);
    return a;
}

static struct value repeat(struct sandbox *sandbox, struct value sequence, int64_t times)
{
    struct value result = sequence.kind == VALUE_STRING ? value_name(STR("")) : (struct value){.kind = sequence.kind};
    for (; times > 0; times /= 2) {
        if (times % 2)
            result = concatenate(sandbox, result, sequence);
        if (times > 1)
            sequence = concatenate(sandbox, sequence, sequence);
    }
    return result;
}

static double operate_on_floats(enum operation operation, double a, double b)
{
    switch (operation) {
    case OPERATION_ADD:
        return a + b;
    case OPERATION_SUBTRACT:
        return a - b;
    case OPERATION_MULTIPLY:
        return a * b;
    case OPERATION_DIVIDE:
        return a / b;
    case OPERATION_FLOOR_DIVIDE:
        return floor(a / b);
    case OPERATION_MODULO:
        return fmod(a, b) + (fmod(a, b) * b < 0 ? b : 0);
    default:
        return pow(a, b);
    }
}

/* Returns false on overflow. */
static bool operate_on_integers(enum operation operation, int64_t a, int64_t b, int64_t *result)
{
    if (operation == OPERATION_ADD)
        return !__builtin_add_overflow(a, b, result);
    if (operation == OPERATION_SUBTRACT)
        return !__builtin_sub_overflow(a, b, result);
    if (operation == OPERATION_MULTIPLY)
        return !__builtin_mul_overflow(a, b, result);
    if (operation == OPERATION_POWER) {
        for (*result = 1; b; b /= 2)
            if ((b % 2 && __builtin_mul_overflow(*result, a, result)) || (b > 1 && __builtin_mul_overflow(a, a, &a)))
                return false;
        return true;
    }
    if (!b || (a == INT64_MIN && b == -1))
        return false;
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *result = operation == OPERATION_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return true;
}

static bool is_sequence(struct value value)
{
    return value.kind == VALUE_STRING || value_is_list(value);
}

static struct value calculate(struct sandbox *sandbox, enum operation operation, struct value a, struct value b)
{
    if (operation == OPERATION_ADD && is_sequence(a))
        return concatenate(sandbox, a, b);
    if (operation == OPERATION_MULTIPLY && is_sequence(a))
        return repeat(sandbox, a, value_as_int(sandbox, b));
    if (operation == OPERATION_MULTIPLY && is_sequence(b))
        return repeat(sandbox, b, value_as_int(sandbox, a));

    double x = value_as_float(sandbox, a), y = value_as_float(sandbox, b);
    if (y == 0 && operation >= OPERATION_DIVIDE && operation <= OPERATION_MODULO)
        sandbox_fail(sandbox, "division by zero");
    if (!value_is_integer(a) || !value_is_integer(b) || operation == OPERATION_DIVIDE ||
        (operation == OPERATION_POWER && y < 0))
        return value_float(operate_on_floats(operation, x, y));
    int64_t result;
    if (!operate_on_integers(operation, a.integer, b.integer, &result))
        sandbox_fail(sandbox, "an integer is too large");
    return value_int(result);
}

struct value value_operate(struct sandbox *sandbox, enum operation operation, struct value a, struct value b)
{
    switch (operation) {
    case OPERATION_EQUAL:
    case OPERATION_UNEQUAL:
        return value_bool(value_equal(sandbox, a, b) == (operation == OPERATION_EQUAL));
    case OPERATION_LESS:
    case OPERATION_AT_LEAST:
        return value_bool((value_compare(sandbox, a, b) < 0) == (operation == OPERATION_LESS));
    case OPERATION_GREATER:
    case OPERATION_AT_MOST:
        return value_bool((value_compare(sandbox, a, b) > 0) == (operation == OPERATION_GREATER));
    case OPERATION_IN:
    case OPERATION_NOT_IN:
        return value_bool(contains(sandbox, b, a) == (operation == OPERATION_IN));
    case OPERATION_JOIN:
        return concatenate(sandbox, value_string(print_value(sandbox, a)), value_string(print_value(sandbox, b)));
    default:
        return calculate(sandbox, operation, a, b);
    }
}

static struct value loop_attribute(const struct loop *loop, struct str name)
{
    int64_t index = (int64_t)loop->index, count = (int64_t)loop->items.count;
    if (str_equal(name, STR("index0")) || str_equal(name, STR("index")))
        return value_int(index + !str_ends_with(name, STR("0")));
    if (str_equal(name, STR("revindex0")) || str_equal(name, STR("revindex")))
        return value_int(count - index - str_ends_with(name, STR("0")));
    if (str_equal(name, STR("length")))
        return value_int(count);
    if (str_equal(name, STR("first")))
        return value_bool(index == 0);
    if (str_equal(name, STR("last")))
        return value_bool(index == count - 1);
    if (str_equal(name, STR("previtem")) && index > 0)
        return loop->items.items[index - 1];
    if (str_equal(name, STR("nextitem")) && index < count - 1)
        return loop->items.items[index + 1];
    return (struct value){.missing = name};
}

static const struct value *find_member(struct sandbox *sandbox, struct value object, struct value key)
{
    if (object.kind == VALUE_UNDEFINED)
        value_fail(sandbox, "look inside", object);
    return object.kind == VALUE_DICT || object.kind == VALUE_NAMESPACE ? dict_find(sandbox, object.dict, key) : NULL;
}

struct value value_attribute(struct sandbox *sandbox, struct value object, struct str name)
{
    if (object.kind == VALUE_LOOP)
        return loop_attribute(object.loop, name);
    const struct builtin *method = find_method(object.kind, name);
    if (method) {
        struct value *self = sandbox_alloc(sandbox, 1, sizeof *self);
        *self = object;
        return (struct value){.kind = VALUE_FUNCTION, .function = {method, self}};
    }
    const struct value *member = find_member(sandbox, object, value_name(name));
    return member ? *member : (struct value){.missing = name};
}

static int64_t sequence_length(struct sandbox *sandbox, struct value sequence)
{
    return (int64_t)(sequence.kind == VALUE_STRING ? text_character_count(sandbox, sequence.text)
                                                   : sequence.list.count);
}

/* From the character `start` up to the character `stop`. */
static struct value substring(struct text text, int64_t start, int64_t stop)
{
    size_t from = 0, to = 0;
    for (int64_t index = 0; index < stop; index++) {
        if (index == start)
            from = to;
        to += utf8_decode(str_slice(text.bytes, to, text.bytes.length), &(int32_t){0});
    }
    return value_string(text_slice(text, start < stop ? from : to, to));
}

struct value value_item(struct sandbox *sandbox, struct value object, struct value key)
{
    const struct value *member = find_member(sandbox, object, key);
    if (member)
        return *member;
    if (key.kind == VALUE_STRING)
        return value_attribute(sandbox, object, key.text.bytes);
    if (!is_sequence(object) || !value_is_integer(key))
        return (struct value){0};
    int64_t length = sequence_length(sandbox, object), index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length)
        return (struct value){0};
    return object.kind == VALUE_STRING ? substring(object.text, index, index + 1) : object.list.items[index];
}

static int64_t slice_bound(struct sandbox *sandbox, struct value bound, int64_t length, bool backward, bool at_end)
{
    int64_t low = -backward, high = length - backward;
    if (bound.kind == VALUE_NONE)
        return at_end ? high : low;
    int64_t index = value_as_int(sandbox, bound);
    return MAX(low, MIN(high, index + (index < 0 ? length : 0)));
}

struct value value_slice(struct sandbox *sandbox, struct value object, struct value start, struct value stop,
                         struct value step)
{
    if (!is_sequence(object))
        value_fail(sandbox, "slice", object);
    int64_t length = sequence_length(sandbox, object),
            stride = step.kind == VALUE_NONE ? 1 : value_as_int(sandbox, step);
    if (!stride)
        sandbox_fail(sandbox, "a slice's step is zero");
    bool backward = stride < 0;
    int64_t from = slice_bound(sandbox, start, length, backward, backward);
    int64_t to = slice_bound(sandbox, stop, length, backward, !backward);
    if (object.kind == VALUE_STRING && stride == 1)
        return substring(object.text, from, to);

    stride = MAX(-length - 1, MIN(length + 1, stride));
    struct list all = value_as_list(sandbox, object);
    struct value part = {.kind = object.kind};
    for (int64_t i = from; backward ? i > to : i < to; i += stride)
        if (object.kind == VALUE_STRING)
            text_append(sandbox, &part.text, all.items[i].text);
        else
            list_append(sandbox, &part.list, all.items[i]);
    return object.kind == VALUE_STRING ? value_string(part.text) : part;
}
