/* JSON Schema to grammar. The grammar writes only values that the schema allows, though not every one of them. */
#pragma once

#include "constraint/demands.h"

#define PARAMETER_OPEN "<parameter="
#define PARAMETER_CLOSE "\n</parameter>\n"

enum value_form {
    FORM_JSON,       /* properties in the schema's order */
    FORM_ARGUMENTS,  /* a JSON object, with properties in any order at every depth */
    FORM_PARAMETERS, /* the same, but each outermost property is <parameter=NAME>\nVALUE\n</parameter>\n */
};

/* A rule for the values of the source's root, which may be NULL for any. NOWHERE when there are none. */
label schema_rule(struct grammar *g, struct schema_source source, enum value_form form);
