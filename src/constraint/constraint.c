#include "constraint/constraint.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "constraint/reply_grammar.h"
#include "constraint/token_index.h"

enum { MAX_MEMORY = 64 << 20, MAX_WORK = 4000000, MASKS_KEPT = 32 };

struct kept_mask {
    state_id state; /* STATE_DEAD when it is no state's */
    uint64_t last_use;
    uint32_t *bits;
};

struct constraint {
    const struct token_index *index;
    struct matcher matcher;
    state_id state;
    struct kept_mask masks[MASKS_KEPT];
    uint64_t uses;
};

struct compilation {
    struct reply_rules rules;
    struct constraint *constraint;
};

static void compile(struct sandbox *sandbox, void *context)
{
    struct compilation *job = context;
    struct grammar grammar;
    grammar_init(&grammar, sandbox);
    label start = reply_grammar(&grammar, &job->rules);
    job->constraint->state = matcher_init(&job->constraint->matcher, &grammar, start);
}

static bool try_compile(struct compilation *job, struct error *err)
{
    struct sandbox sandbox = {.memory_limit = MAX_MEMORY, .work_limit = MAX_WORK};
    bool ok = sandbox_run(&sandbox, compile, job, err);
    sandbox_free(&sandbox);
    return ok;
}

struct constraint *constraint_new(const struct token_index *index, const struct reply_format *format,
                                  const struct conversation *conversation, enum call_form call_form,
                                  enum reasoning_start reasoning, struct error *err)
{
    /* A model that is made to call a tool may have no idea what to pass, so it gets the schema's help if it can. */
    struct compilation job = {{format, conversation, call_form, reasoning, format->tool_choice == TOOL_CHOICE_REQUIRED},
                              xcalloc(1, sizeof *job.constraint)};
    job.constraint->index = index;
    bool ok = try_compile(&job, err);
    if (!ok && job.rules.guide_arguments) {
        job.rules.guide_arguments = false;
        ok = try_compile(&job, err);
    }
    if (ok)
        return job.constraint;
    error_prefix(err, "the reply cannot be constrained");
    free(job.constraint);
    return NULL;
}

void constraint_free(struct constraint *constraint)
{
    if (!constraint)
        return;
    for (size_t i = 0; i < MASKS_KEPT; i++)
        free(constraint->masks[i].bits);
    matcher_free(&constraint->matcher);
    free(constraint);
}

static void renew(struct constraint *constraint)
{
    if (matcher_renew(&constraint->matcher, &constraint->state))
        for (size_t i = 0; i < MASKS_KEPT; i++)
            constraint->masks[i].state = STATE_DEAD;
}

/* The current state's, or else the one that has gone unused for longest. */
static struct kept_mask *find_mask(struct constraint *constraint)
{
    struct kept_mask *oldest = constraint->masks;
    for (struct kept_mask *mask = constraint->masks; mask < constraint->masks + MASKS_KEPT; mask++) {
        if (mask->state == constraint->state)
            return mask;
        oldest = mask->last_use < oldest->last_use ? mask : oldest;
    }
    return oldest;
}

const uint32_t *constraint_allowed(struct constraint *constraint)
{
    const struct token_index *index = constraint->index;
    unsigned marks = constraint->matcher.states[constraint->state].marks;
    if (constraint->state == STATE_DEAD)
        return NULL;
    if (marks & MARK_FREE && !(marks & MARK_NEAR_TAG))
        return marks & MARK_COMPLETE ? NULL : index->text_mask;

    renew(constraint);
    struct kept_mask *mask = find_mask(constraint);
    if (!mask->bits)
        mask->bits = xcalloc(index->words, sizeof *mask->bits);
    if (mask->state != constraint->state)
        token_index_mask(index, &constraint->matcher, constraint->state, mask->bits);
    mask->state = constraint->state;
    mask->last_use = ++constraint->uses;
    return mask->bits;
}

void constraint_accept(struct constraint *constraint, int32_t token)
{
    const struct tokenizer *tokenizer = constraint->index->text->tokenizer;
    struct str bytes = tokenizer_is_control(tokenizer, token) ? STR("") : tokenizer_bytes(tokenizer, token);
    renew(constraint);
    for (size_t i = 0; i < bytes.length; i++)
        constraint->state = matcher_move(&constraint->matcher, constraint->state, bytes.data[i]);
}
