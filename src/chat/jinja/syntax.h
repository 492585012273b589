/* A parsed template. Each kind of node lists the fields that it uses; `items` and `body` are lists linked by `next`. */
#pragma once

#include "chat/jinja/operators.h"

enum node_kind {
    NODE_CONSTANT,    /* constant */
    NODE_NAME,        /* name */
    NODE_LIST,        /* items */
    NODE_TUPLE,       /* items */
    NODE_DICT,        /* items: keys and values in turn */
    NODE_ATTRIBUTE,   /* left.name */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[items: start, stop and step] */
    NODE_CALL,        /* left(items) */
    NODE_FILTER,      /* left|name(items), also for a test; builtin is NULL when the name is unknown */
    NODE_NOT,         /* not left */
    NODE_AND,         /* left and right */
    NODE_OR,          /* left or right */
    NODE_OPERATOR,    /* left operation right */
    NODE_CONDITIONAL, /* left if condition else right, which may be NULL */
    NODE_CAPTURE,     /* what body prints */

    NODE_PRINT,  /* right */
    NODE_IF,     /* items: branches */
    NODE_BRANCH, /* condition, which is NULL for else; body */
    NODE_FOR,    /* for left in right if condition, body, otherwise */
    NODE_SET,    /* left = right */
    NODE_MACRO,  /* name(items: names, each with its default as right), body */
    NODE_BREAK,
    NODE_CONTINUE,
};

struct node {
    enum node_kind kind;
    int line;
    struct str name;
    struct str keyword; /* of an argument that is passed by name */
    struct value constant;
    enum operation operation;
    const struct builtin *builtin;
    struct node *left, *right, *condition, *items, *body, *otherwise, *next;
};

/* The template's statements. Fails with the line of the first mistake. */
const struct node *parse_template(struct sandbox *sandbox, struct str source);
