/* The memory that a model needs, as far as can be told before it is loaded. */
#pragma once

#include <stddef.h>

/* Tokens that a model is given room for if at all possible, and unless that is costly. */
enum { LEAST_CONTEXT = 8192, USUAL_CONTEXT = 65536 };

/* In bytes. */
struct demand {
    size_t weights;         /* where types of under 4 bits are held in 4 */
    size_t compact, routed; /* the same in their compact forms; and of that, the routed experts */
    size_t token, state;
    size_t scratch; /* on a GPU. An estimate: the device knows its own only after loading */
};
