/* Operators, attributes, items and slices, as Jinja has them. */
#pragma once

#include "chat/jinja/value.h"

enum operation {
    OPERATION_EQUAL,
    OPERATION_UNEQUAL,
    OPERATION_LESS,
    OPERATION_AT_MOST,
    OPERATION_GREATER,
    OPERATION_AT_LEAST,
    OPERATION_IN,
    OPERATION_NOT_IN,
    OPERATION_JOIN,
    OPERATION_ADD,
    OPERATION_SUBTRACT,
    OPERATION_MULTIPLY,
    OPERATION_DIVIDE,
    OPERATION_FLOOR_DIVIDE,
    OPERATION_MODULO,
    OPERATION_POWER,
    OPERATION_COUNT,
};

struct value value_operate(struct sandbox *sandbox, enum operation operation, struct value a, struct value b);

/* Each falls back on the other, and then on an undefined value. */
struct value value_attribute(struct sandbox *sandbox, struct value object, struct str name);
struct value value_item(struct sandbox *sandbox, struct value object, struct value key);

struct value value_slice(struct sandbox *sandbox, struct value object, struct value start, struct value stop,
                         struct value step);
