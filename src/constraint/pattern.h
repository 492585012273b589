/* Regular expressions, as JSON Schema's `pattern` has them. */
#pragma once

#include "constraint/characters.h"

struct pattern;

/* NULL for a malformed one, for lookaround, backreferences, \b, \p and anchors inside, or if it is too large. */
struct pattern *pattern_parse(struct sandbox *sandbox, struct str source);

/* A string in which the pattern matches, and whose length in characters is within `length`. It counts in the current
 * rule's register. A raw one holds no newline, which could be taken for the start of its closing tag. */
label grammar_pattern(struct grammar *g, struct pattern *pattern, struct bounds length, enum spelling spelling,
                      label next);
