#include "constraint/matcher.h"

#include <stdlib.h>

#include "base/alloc.h"

enum { MAX_THREADS = 8192, WORK_PER_TOKEN = 1000000, STATES_KEPT = 4096, BYTES_KEPT = 4 << 20, NO_FRAME = 0 };

struct frame {
    uint32_t caller;
    label resume;
    uint64_t value; /* the register */
};

/* A set of them holds those that wait for a byte, and those at a mark. */
struct thread {
    label at;
    uint32_t frame;
};

struct thread_list {
    struct thread *items;
    size_t count, capacity;
};

/* Scratch for following every instruction that takes no byte. */
struct closure {
    struct thread_list pending, settled;
    struct visit {
        uint32_t frame, earlier; /* the earlier visit to the same instruction, plus one */
        label at;
    } * visits;
    size_t visit_count, visit_capacity;
    uint32_t *last_visits; /* by instruction, plus one */
};

static void push(struct thread_list *list, label at, uint32_t frame)
{
    if (at == NOWHERE)
        return;
    if (list->count == list->capacity)
        list->items = xgrow(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = (struct thread){at, frame};
}

static struct frame frame_of(const struct intern_table *frames, uint32_t number)
{
    struct frame frame;
    memcpy(&frame, intern_get(frames, number).data, sizeof frame);
    return frame;
}

static uint32_t number_frame(struct matcher *m, struct frame frame)
{
    return intern(&m->frames, &frame, sizeof frame);
}

static bool first_visit(struct matcher *m, struct thread thread)
{
    struct closure *c = m->closure;
    for (uint32_t visit = c->last_visits[thread.at]; visit; visit = c->visits[visit - 1].earlier, m->work++)
        if (c->visits[visit - 1].frame == thread.frame)
            return false;
    if (c->visit_count == c->visit_capacity)
        c->visits = xgrow(c->visits, &c->visit_capacity, c->visit_count + 1, sizeof *c->visits);
    c->visits[c->visit_count++] = (struct visit){thread.frame, c->last_visits[thread.at], thread.at};
    c->last_visits[thread.at] = (uint32_t)c->visit_count;
    return true;
}

static bool use_register(const struct instruction *instruction, uint64_t *value)
{
    uint64_t before = *value, bits = before & instruction->low;
    switch (instruction->opcode) {
    case OP_COUNT:
        *value += before < (uint64_t)instruction->other;
        return before >= instruction->low && before <= instruction->high;
    case OP_CLAIM:
        *value |= instruction->low;
        return !bits;
    default:
        return (bits == instruction->low) == (instruction->opcode == OP_HAS_ALL);
    }
}

static void follow(struct matcher *m, struct thread thread)
{
    struct thread_list *pending = &m->closure->pending;
    const struct instruction *instruction = &m->program[thread.at];
    struct frame frame;
    switch (instruction->opcode) {
    case OP_MARK:
        push(pending, instruction->next, thread.frame);
        /* fall through */
    case OP_BYTE:
    case OP_LAST_BYTE:
        push(&m->closure->settled, thread.at, thread.frame);
        break;
    case OP_EITHER:
        push(pending, instruction->other, thread.frame);
        push(pending, instruction->next, thread.frame);
        break;
    case OP_CALL:
        push(pending, instruction->other, number_frame(m, (struct frame){thread.frame, instruction->next, 0}));
        break;
    case OP_RETURN:
        frame = frame_of(&m->frames, thread.frame);
        push(pending, frame.resume, frame.caller);
        break;
    default:
        frame = frame_of(&m->frames, thread.frame);
        if (use_register(instruction, &frame.value))
            push(pending, instruction->next, number_frame(m, frame));
    }
}

static state_id number_state(struct matcher *m, struct thread_list threads)
{
    size_t known = m->thread_sets.count;
    uint32_t number = intern(&m->thread_sets, threads.items, threads.count * sizeof *threads.items);
    if (number < known)
        return (state_id)number;
    m->states = xgrow(m->states, &m->state_capacity, known + 1, sizeof *m->states);
    struct state *state = &m->states[number];
    *state = (struct state){0};
    memset(state->moves, 0xff, sizeof state->moves);
    for (size_t i = 0; i < threads.count; i++)
        if (m->program[threads.items[i].at].opcode == OP_MARK)
            state->marks |= m->program[threads.items[i].at].low;
    return (state_id)number;
}

/* The state that the pending threads come to rest in. */
static state_id settle(struct matcher *m)
{
    struct closure *c = m->closure;
    c->settled.count = 0;
    for (; c->pending.count && c->settled.count < MAX_THREADS && m->work < 2 * WORK_PER_TOKEN; m->work++) {
        struct thread thread = c->pending.items[--c->pending.count];
        if (first_visit(m, thread))
            follow(m, thread);
    }
    c->pending.count = 0;
    while (c->visit_count)
        c->last_visits[c->visits[--c->visit_count].at] = 0;
    return c->settled.count ? number_state(m, c->settled) : STATE_DEAD;
}

static struct thread_list threads_of(const struct intern_table *thread_sets, state_id state)
{
    struct str bytes = intern_get(thread_sets, state);
    return (struct thread_list){(struct thread *)bytes.data, bytes.length / sizeof(struct thread), 0};
}

state_id matcher_work_out(struct matcher *m, state_id from, uint8_t byte)
{
    if (m->work >= WORK_PER_TOKEN || m->thread_sets.count >= STATE_UNKNOWN)
        return STATE_DEAD;
    struct thread_list threads = threads_of(&m->thread_sets, from), *pending = &m->closure->pending;
    m->work += threads.count + 32;
    uint64_t low = 0, high = UINT8_MAX; /* the bytes that every thread treats as it treats this one */
    bool last = false;
    for (size_t i = threads.count; i--;) {
        const struct instruction *instruction = &m->program[threads.items[i].at];
        if (instruction->opcode == OP_MARK)
            continue;
        bool before = byte<instruction->low, after = byte> instruction->high;
        low = MAX(low, before ? 0 : after ? instruction->high + 1 : instruction->low);
        high = MIN(high, after ? UINT8_MAX : before ? instruction->low - 1 : instruction->high);
        if (before || after)
            continue;
        if (instruction->opcode == OP_LAST_BYTE && !last) {
            last = true;
            pending->count = 0;
        }
        if (instruction->opcode == OP_LAST_BYTE || !last)
            push(pending, instruction->next, threads.items[i].frame);
    }
    state_id to = settle(m);
    for (uint64_t each = low; each <= high; each++)
        m->states[from].moves[each] = to;
    return to;
}

static void start_tables(struct matcher *m)
{
    m->thread_sets = m->frames = (struct intern_table){0};
    number_frame(m, (struct frame){0});
    number_state(m, (struct thread_list){&(struct thread){0}, 0, 0});
}

state_id matcher_init(struct matcher *m, const struct grammar *grammar, label start)
{
    *m = (struct matcher){.program = xmemdup(grammar->program, grammar->length, sizeof *grammar->program)};
    m->closure = xcalloc(1, sizeof *m->closure);
    m->closure->last_visits = xcalloc(grammar->length, sizeof *m->closure->last_visits);
    start_tables(m);
    push(&m->closure->pending, start, NO_FRAME);
    return settle(m);
}

/* Numbers anew the frames that `threads` stand on. A caller's number is always lower than its callee's. */
static void carry_frames(struct matcher *m, const struct intern_table *old, struct thread_list threads)
{
    uint32_t *numbers = xcalloc(old->count, sizeof *numbers);
    for (size_t i = 0; i < threads.count; i++)
        numbers[threads.items[i].frame] = 1;
    for (uint32_t number = old->count - 1; number > NO_FRAME; number--)
        numbers[frame_of(old, number).caller] |= numbers[number];
    numbers[NO_FRAME] = NO_FRAME;
    for (uint32_t number = NO_FRAME + 1; number < old->count; number++) {
        struct frame frame = frame_of(old, number);
        frame.caller = numbers[frame.caller];
        numbers[number] = numbers[number] ? number_frame(m, frame) : NO_FRAME;
    }
    for (size_t i = 0; i < threads.count; i++)
        threads.items[i].frame = numbers[threads.items[i].frame];
    free(numbers);
}

bool matcher_renew(struct matcher *m, state_id *current)
{
    m->work = 0;
    if (m->thread_sets.count < STATES_KEPT && m->thread_sets.bytes.length + m->frames.bytes.length < BYTES_KEPT)
        return false;
    struct intern_table thread_sets = m->thread_sets, frames = m->frames;
    struct thread_list threads = threads_of(&thread_sets, *current);
    start_tables(m);
    carry_frames(m, &frames, threads);
    *current = number_state(m, threads);
    intern_table_free(&thread_sets);
    intern_table_free(&frames);
    return true;
}

void matcher_free(struct matcher *m)
{
    free(m->closure->pending.items);
    free(m->closure->settled.items);
    free(m->closure->visits);
    free(m->closure->last_visits);
    free(m->closure);
    free(m->program);
    free(m->states);
    intern_table_free(&m->thread_sets);
    intern_table_free(&m->frames);
}
