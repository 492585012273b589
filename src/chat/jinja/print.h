/* Values as text, byte for byte as Python writes them. Only a string printed as itself keeps its markup. */
#pragma once

#include "chat/jinja/value.h"

/* As str() does; an undefined value is empty. */
struct text print_value(struct sandbox *sandbox, struct value value);

/* The options of json.dumps. */
struct json_style {
    struct str item_separator, key_separator;
    struct str indent; /* its data is NULL for one line */
    bool ascii, sort_keys;
};

#define JSON_STYLE_DEFAULT ((struct json_style){.item_separator = STR(", "), .key_separator = STR(": ")})

struct text print_json(struct sandbox *sandbox, struct value value, struct json_style style);
