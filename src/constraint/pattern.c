#include "constraint/pattern.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/utf8.h"

enum { MAX_SOURCE = 2048, MAX_NESTING = 32, MAX_POSITIONS = 4096 };

struct pattern {
    enum { PATTERN_CHARACTER, PATTERN_SEQUENCE, PATTERN_CHOICE, PATTERN_REPEAT } kind;
    struct character_set set;
    label rule;                     /* for `set`, once it is built */
    struct pattern *last, *earlier; /* its parts, from the end; a repeat has one */
    struct bounds times, length;
    uint64_t positions; /* its size with every repeat written out */
};

static uint64_t add(uint64_t a, uint64_t b)
{
    return a > UNBOUNDED - b ? UNBOUNDED : a + b;
}

static uint64_t multiply(uint64_t a, uint64_t b)
{
    return b && a > UNBOUNDED / b ? UNBOUNDED : a * b;
}

static uint64_t subtract(uint64_t a, uint64_t b)
{
    return a == UNBOUNDED ? a : a > b ? a - b : 0;
}

static struct bounds add_bounds(struct bounds a, struct bounds b)
{
    return (struct bounds){add(a.min, b.min), add(a.max, b.max)};
}

static struct bounds multiply_bounds(struct bounds a, struct bounds b)
{
    return (struct bounds){multiply(a.min, b.min), multiply(a.max, b.max)};
}

struct reader {
    struct sandbox *sandbox;
    struct str rest;
    int nesting;
    bool failed;
};

static bool sees(const struct reader *r, const char *text)
{
    return str_starts_with(r->rest, str_from(text));
}

static void skip(struct reader *r, size_t length)
{
    r->rest = str_slice(r->rest, length, r->rest.length);
}

static bool take(struct reader *r, const char *text)
{
    bool seen = sees(r, text);
    skip(r, seen ? strlen(text) : 0);
    return seen;
}

static int32_t take_character(struct reader *r)
{
    int32_t code = UTF8_INVALID;
    if (r->rest.length)
        skip(r, utf8_decode(r->rest, &code));
    r->failed |= code < 0;
    return MAX(code, 0);
}

/* -1 unless there are from `min` to `max` digits. */
static int64_t take_number(struct reader *r, int base, size_t min, size_t max)
{
    char digits[16] = {0};
    size_t count = 0;
    for (; count < max && count < r->rest.length && (base == 16 ? isxdigit : isdigit)((uint8_t)r->rest.data[count]);
         count++)
        digits[count] = r->rest.data[count];
    skip(r, count);
    return count < min ? -1 : strtoll(digits, NULL, base);
}

static struct character_set set_of(struct reader *r, const int32_t *pairs)
{
    struct character_set set = {0};
    for (; *pairs; pairs += 2)
        set = characters_with(r->sandbox, set, pairs[0], pairs[1]);
    return set;
}

#define SET_OF(r, ...) set_of(r, (const int32_t[]){__VA_ARGS__, 0})

static struct character_set only(struct reader *r, int32_t code)
{
    r->failed |= code < 0;
    return characters_with(r->sandbox, (struct character_set){0}, code, code);
}

static struct character_set read_escape(struct reader *r)
{
    static const char letters[] = "nrtfv0", meanings[] = "\n\r\t\f\v";
    int32_t code = take_character(r);
    if (code >= 0x80 || !isalnum(code))
        return only(r, code);
    if (code == 'x' || code == 'u')
        return only(r, (int32_t)take_number(r, 16, code == 'x' ? 2 : 4, code == 'x' ? 2 : 4));
    if (strchr(letters, code))
        return only(r, meanings[strchr(letters, code) - letters]);
    struct character_set set = {0};
    if (tolower(code) == 'd')
        set = SET_OF(r, '0', '9');
    else if (tolower(code) == 'w')
        set = SET_OF(r, '0', '9', 'A', 'Z', '_', '_', 'a', 'z');
    else if (tolower(code) == 's')
        set = SET_OF(r, '\t', '\r', ' ', ' ', 0xa0, 0xa0, 0x1680, 0x1680, 0x2000, 0x200a, 0x2028, 0x2029, 0x202f,
                     0x202f, 0x205f, 0x205f, 0x3000, 0x3000);
    r->failed |= !set.count;
    return isupper(code) ? characters_complement(r->sandbox, set) : set;
}

static struct character_set read_member(struct reader *r)
{
    return take(r, "\\") ? read_escape(r) : only(r, take_character(r));
}

static bool is_single(struct character_set set)
{
    return set.count == 1 && set.ranges[0].first == set.ranges[0].last;
}

static struct character_set read_class(struct reader *r)
{
    bool negated = take(r, "^");
    struct character_set set = {0};
    while (!r->failed && !take(r, "]")) {
        struct character_set member = read_member(r);
        if (is_single(member) && !sees(r, "-]") && take(r, "-")) {
            struct character_set end = read_member(r);
            r->failed |= !is_single(end) || end.ranges[0].last < member.ranges[0].first;
            if (!r->failed)
                member.ranges[0].last = end.ranges[0].last;
        }
        for (size_t i = 0; i < member.count; i++)
            set = characters_with(r->sandbox, set, member.ranges[i].first, member.ranges[i].last);
    }
    return negated ? characters_complement(r->sandbox, set) : set;
}

static struct pattern *new_pattern(struct reader *r, struct pattern pattern)
{
    return memcpy(sandbox_alloc(r->sandbox, 1, sizeof pattern), &pattern, sizeof pattern);
}

static struct pattern *character(struct reader *r, struct character_set set)
{
    return new_pattern(r, (struct pattern){PATTERN_CHARACTER, set, .length = {1, 1}, .positions = 1});
}

static struct pattern *repeated(struct reader *r, struct pattern *part, struct bounds times)
{
    uint64_t copies = times.max == UNBOUNDED ? times.min + 1 : times.max;
    return new_pattern(r, (struct pattern){PATTERN_REPEAT, .last = part, .times = times,
                                           .length = multiply_bounds(part->length, times),
                                           .positions = multiply(copies, MAX(part->positions, 1))});
}

static void add_part(struct pattern *whole, struct pattern *part)
{
    if (whole->kind == PATTERN_SEQUENCE || !whole->last)
        whole->length = add_bounds(whole->length, part->length);
    else
        whole->length =
            (struct bounds){MIN(whole->length.min, part->length.min), MAX(whole->length.max, part->length.max)};
    whole->positions = add(whole->positions, part->positions);
    part->earlier = whole->last;
    whole->last = part;
}

static struct pattern *read_choice(struct reader *r);

static struct pattern *read_group(struct reader *r)
{
    if (!sees(r, "?<=") && !sees(r, "?<!") && (take(r, "?<") || take(r, "?P<")))
        while (!r->failed && take_character(r) != '>')
            continue;
    else
        take(r, "?:");
    r->failed |= ++r->nesting > MAX_NESTING;
    struct pattern *group = read_choice(r);
    r->nesting--;
    r->failed |= !take(r, ")");
    return group;
}

static struct pattern *read_atom(struct reader *r)
{
    if (take(r, "("))
        return read_group(r);
    if (take(r, "["))
        return character(r, read_class(r));
    if (take(r, "."))
        return character(r, characters_complement(r->sandbox, SET_OF(r, '\n', '\n', '\r', '\r', 0x2028, 0x2029)));
    r->failed |= str_contains(STR("^$*+?"), str_slice(r->rest, 0, 1));
    return character(r, read_member(r));
}

/* Braces that hold no count are ordinary characters. */
static bool take_counts(struct reader *r, struct bounds *times)
{
    struct reader ahead = *r;
    int64_t min = take(&ahead, "{") ? take_number(&ahead, 10, 1, 12) : -1;
    int64_t max = take(&ahead, ",") ? take_number(&ahead, 10, 1, 12) : min;
    if (min < 0 || !take(&ahead, "}"))
        return false;
    *r = ahead;
    *times = (struct bounds){min, max < 0 ? UNBOUNDED : (uint64_t)max};
    r->failed |= times->max < times->min;
    return true;
}

static struct pattern *read_term(struct reader *r)
{
    struct pattern *atom = read_atom(r);
    struct bounds times = {sees(r, "+"), sees(r, "?") ? 1 : UNBOUNDED};
    if (!take(r, "*") && !take(r, "+") && !take(r, "?") && !take_counts(r, &times))
        return atom;
    take(r, "?"); /* laziness changes no verdict */
    return repeated(r, atom, times);
}

static struct pattern *any_text(struct reader *r)
{
    struct pattern *any = character(r, characters_complement(r->sandbox, (struct character_set){0}));
    return repeated(r, any, (struct bounds){0, UNBOUNDED});
}

static bool at_sequence_end(const struct reader *r)
{
    return r->failed || !r->rest.length || sees(r, "|") || sees(r, ")");
}

/* Without its anchor, an outermost alternative may have any text before it or after it. */
static struct pattern *read_sequence(struct reader *r)
{
    struct pattern *sequence = new_pattern(r, (struct pattern){.kind = PATTERN_SEQUENCE});
    bool outermost = !r->nesting, anchored = false;
    if (outermost && !take(r, "^"))
        add_part(sequence, any_text(r));
    while (!at_sequence_end(r) && !(anchored = outermost && take(r, "$")))
        add_part(sequence, read_term(r));
    if (outermost && !anchored)
        add_part(sequence, any_text(r));
    return sequence;
}

static struct pattern *read_choice(struct reader *r)
{
    struct pattern *choice = new_pattern(r, (struct pattern){.kind = PATTERN_CHOICE});
    do
        add_part(choice, read_sequence(r));
    while (!r->failed && take(r, "|"));
    return choice;
}

struct pattern *pattern_parse(struct sandbox *sandbox, struct str source)
{
    struct reader reader = {sandbox, source, .failed = source.length > MAX_SOURCE};
    struct pattern *pattern = read_choice(&reader);
    return reader.failed || reader.rest.length || pattern->positions > MAX_POSITIONS ? NULL : pattern;
}

struct writer {
    struct grammar *g;
    struct bounds length;
    enum spelling spelling;
};

/* A character is allowed only if the rest of the pattern can still bring the length within its bounds. */
static label write_character(const struct writer *w, struct pattern *pattern, struct bounds rest, label next)
{
    rest = add_bounds(rest, pattern->length);
    if (rest.min > w->length.max)
        return NOWHERE;
    if (!pattern->rule) {
        bool raw = w->spelling == SPELLING_RAW;
        struct character_set set = raw ? characters_without(w->g->sandbox, pattern->set, '\n', '\n') : pattern->set;
        pattern->rule = grammar_character(w->g, set, w->spelling, RETURN);
    }
    struct bounds before = {subtract(w->length.min, rest.max), subtract(w->length.max, rest.min)};
    return grammar_count(w->g, before, w->length, grammar_call(w->g, pattern->rule, next));
}

/* `rest` is the length of what `next` can match. */
static label write_pattern(const struct writer *w, struct pattern *pattern, struct bounds rest, label next);

static label write_repeat(const struct writer *w, const struct pattern *pattern, struct bounds rest, label next)
{
    struct bounds times = pattern->times;
    label tail = next;
    if (times.max == UNBOUNDED) {
        tail = grammar_declare(w->g);
        label again = write_pattern(w, pattern->last, (struct bounds){rest.min, UNBOUNDED}, tail);
        tail = grammar_define(w->g, tail, grammar_either(w->g, again, next));
    }
    for (uint64_t copy = times.max == UNBOUNDED ? times.min : times.max; copy > 0; copy--) {
        struct bounds later = {subtract(times.min, copy), subtract(times.max, copy)};
        tail = write_pattern(w, pattern->last, add_bounds(rest, multiply_bounds(pattern->last->length, later)), tail);
        tail = grammar_either(w->g, tail, copy > times.min ? next : NOWHERE);
    }
    return tail;
}

static label write_pattern(const struct writer *w, struct pattern *pattern, struct bounds rest, label next)
{
    sandbox_charge(w->g->sandbox, 1);
    if (pattern->kind == PATTERN_CHARACTER)
        return write_character(w, pattern, rest, next);
    if (pattern->kind == PATTERN_REPEAT)
        return write_repeat(w, pattern, rest, next);
    label whole = pattern->kind == PATTERN_SEQUENCE ? next : NOWHERE;
    for (struct pattern *part = pattern->last; part; part = part->earlier) {
        if (pattern->kind == PATTERN_CHOICE) {
            whole = grammar_either(w->g, whole, write_pattern(w, part, rest, next));
        } else {
            whole = write_pattern(w, part, rest, whole);
            rest = add_bounds(rest, part->length);
        }
    }
    return whole;
}

label grammar_pattern(struct grammar *g, struct pattern *pattern, struct bounds length, enum spelling spelling,
                      label next)
{
    if (pattern->length.max < length.min)
        return NOWHERE;
    /* Bounds that the pattern already keeps need no counting. */
    length.min = pattern->length.min >= length.min ? 0 : length.min;
    length.max = pattern->length.max <= length.max ? UNBOUNDED : length.max;
    return write_pattern(&(struct writer){g, length, spelling}, pattern, (struct bounds){0},
                         grammar_check_count(g, length, next));
}
