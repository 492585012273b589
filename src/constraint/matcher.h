/* Runs a grammar as a deterministic automaton, whose states and moves are worked out when they are first needed.
 * A state is a set of threads, and a thread is a place in the program with its stack of calls. */
#pragma once

#include "constraint/grammar.h"
#include "constraint/intern.h"

typedef uint16_t state_id;

enum { STATE_DEAD = 0, STATE_UNKNOWN = UINT16_MAX, MAX_SUCCESSORS = 6 };

struct state {
    state_id moves[256];
    unsigned marks; /* grammar_marks */
    /* For the user of the matcher, and zero at first. */
    bool successors_known;
    uint8_t successor_count;
    state_id successors[MAX_SUCCESSORS];
};

struct matcher {
    struct instruction *program;
    struct state *states; /* may move whenever a move is worked out */
    size_t state_capacity;
    struct intern_table thread_sets, frames;
    size_t work;
    struct closure *closure;
};

/* Copies the program. Returns the first state. */
state_id matcher_init(struct matcher *m, const struct grammar *grammar, label start);
void matcher_free(struct matcher *m);

/* Call before each token. It renews the allowance of work, past which new moves lead to STATE_DEAD: a hostile
 * grammar then allows less, and stalls nobody. If the automaton has grown large, it forgets every state but
 * `current`, which it renumbers, and returns true. */
bool matcher_renew(struct matcher *m, state_id *current);

state_id matcher_work_out(struct matcher *m, state_id from, uint8_t byte);

static inline state_id matcher_move(struct matcher *m, state_id from, uint8_t byte)
{
    state_id to = m->states[from].moves[byte];
    return to != STATE_UNKNOWN ? to : matcher_work_out(m, from, byte);
}
