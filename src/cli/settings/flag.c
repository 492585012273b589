#include "cli/settings/flag.h"

#include <assert.h>
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/duration.h"
#include "base/file.h"
#include "server/access.h"

void flag_table_add(struct flag_table *table, const struct flag *flags)
{
    for (; flags->name; flags++) {
        assert(table->count + 1 < (int)COUNT_OF(table->flags));
        table->flags[table->count++] = *flags;
    }
}

const struct flag *flag_table_find(const struct flag_table *table, const char *name)
{
    for (const struct flag *flag = table->flags; flag->name; flag++)
        if (!strcmp(flag->name, name))
            return flag;
    return NULL;
}

bool flag_is_list(const struct flag *flag)
{
    return flag->type == FLAG_LIST || flag->type == FLAG_ORIGINS;
}

int flag_choice(const char *words, const char *text)
{
    for (int i = 0; *words; i++) {
        size_t length = strcspn(words, "|");
        if (strlen(text) == length && !strncasecmp(words, text, length))
            return i;
        words += length + (words[length] == '|');
    }
    return -1;
}

static bool set_number(const struct flag *flag, const char *text, struct error *err)
{
    bool whole = flag->type != FLAG_FLOAT;
    char *end;
    double number = whole ? (double)strtoll(text, &end, 10) : strtod(text, &end);
    if (flag->type == FLAG_TOKENS && end > text && *end && strchr("kKmM", *end))
        number *= tolower((unsigned char)*end++) == 'k' ? 1 << 10 : 1 << 20;
    if (end == text || *end || !(number >= flag->min && number <= flag->max))
        return failure_as(err, ERROR_INVALID, "%s takes a %s from %.10g to %.10g, not '%s'", flag->name,
                          whole ? "whole number" : "number", flag->min, flag->max, text);
    if (whole)
        *(int *)flag->value = (int)number;
    else
        *(float *)flag->value = (float)number;
    return true;
}

static bool set_size(const struct flag *flag, const char *text, struct error *err)
{
    static const char units[] = "KMGT";
    char *end;
    double bytes = strtod(text, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        bytes = ldexp(bytes, 10 * (int)(unit - units + 1));
        end++;
    }
    bool known_suffix = !*end || !strcasecmp(end, "B") || (unit && !strcasecmp(end, "iB"));
    if (!isdigit((unsigned char)*text) || !known_suffix || bytes > 0x1p60)
        return failure_as(err, ERROR_INVALID, "%s takes a size such as 256M or 8G, not '%s'", flag->name, text);
    *(size_t *)flag->value = (size_t)bytes;
    return true;
}

/* 1, 0, or -1 for any other word. */
static int truth_of(const char *text)
{
    int choice = flag_choice("false|true|off|on|no|yes|0|1", text);
    return choice < 0 ? -1 : choice % 2;
}

static bool set_switch(const struct flag *flag, const char *text, struct error *err)
{
    *(bool *)flag->value = truth_of(text) == 1;
    return truth_of(text) >= 0 || failure_as(err, ERROR_INVALID, "%s takes true or false, not '%s'", flag->name, text);
}

static bool set_text(const struct flag *flag, const char *text)
{
    *(const char **)flag->value = text;
    return true;
}

/* Words match in any letter case. The value keeps the user's spelling, so its reader must ignore case too. */
static bool set_choice(const struct flag *flag, const char *text, struct error *err)
{
    if (truth_of(text) >= 0 && flag_choice(flag->value_name, "on") >= 0)
        text = truth_of(text) ? "on" : "off";
    if (flag_choice(flag->value_name, text) < 0)
        return failure_as(err, ERROR_INVALID, "%s takes %s, not '%s'", flag->name, flag->value_name, text);
    return set_text(flag, text);
}

static bool add_to_list(const struct flag *flag, const char *text, struct error *err)
{
    struct text_list *list = flag->value;
    if (list->count == (int)COUNT_OF(list->items))
        return failure_as(err, ERROR_INVALID, "%s may be given at most %d times", flag->name, list->count);
    list->items[list->count++] = text;
    return true;
}

bool flag_set_value(const struct flag *flag, const char *text, struct error *err)
{
    switch (flag->type) {
    case FLAG_SWITCH:
        return set_switch(flag, text, err);
    case FLAG_INT:
    case FLAG_TOKENS:
    case FLAG_FLOAT:
        return set_number(flag, text, err);
    case FLAG_SIZE:
        return set_size(flag, text, err);
    case FLAG_CHOICE:
        return set_choice(flag, text, err);
    case FLAG_DURATION:
        if (!duration_parse(str_from(text), &(double){0}, err))
            return failure_as(err, ERROR_INVALID, "%s takes seconds, or a time such as 5m or 1h30m, not '%s'",
                              flag->name, text);
        break;
    case FLAG_FILE:
        if (!file_exists(text) || file_is_directory(text))
            return failure_as(err, ERROR_INVALID, "%s takes a file, and there is none at '%s'", flag->name, text);
        break;
    case FLAG_DRAFT:
        if (flag_choice(DRAFT_METHODS, text) < 0 && !strchr(text, '/') && !file_exists(text))
            return failure_as(err, ERROR_INVALID, "%s takes auto, off, lookup, mtp or a model, not '%s'", flag->name,
                              text);
        break;
    case FLAG_ORIGINS:
        if (!access_is_origin_pattern(text))
            return failure_as(err, ERROR_INVALID,
                              "%s takes one origin such as https://app.example, https://*.app.example or "
                              "http://localhost:*, not '%s'",
                              flag->name, text);
        return add_to_list(flag, text, err);
    case FLAG_LIST:
        return add_to_list(flag, text, err);
    case FLAG_TEXT:
        break;
    }
    return set_text(flag, text);
}

bool flag_set_option(const struct flag *flag, const char *text, struct error *err)
{
    struct error why;
    return flag_set_value(flag, text, &why) || failure_as(err, why.kind, "--%s", why.message);
}

void assignments_add(struct assignments *list, struct assignment assignment)
{
    list->items = xgrow(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = assignment;
}

const struct assignment *assignments_find(const struct assignments *list, const char *key)
{
    for (size_t i = 0; i < list->count; i++)
        if (!strcmp(list->items[i].key, key))
            return &list->items[i];
    return NULL;
}
