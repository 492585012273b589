#include "loader/model_name.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/file.h"
#include "hub/name.h"
#include "hub/ollama.h"

/* ".../models--org--repo/snapshots/HASH" is a folder in the Hugging Face cache. */
static char *name_of_folder(const char *path)
{
    const char *cached = strstr(path, "/models--");
    if (!cached || !strstr(cached, "/snapshots/"))
        return xstrdup(file_name_in(path));
    const char *org = cached + strlen("/models--"), *end = strchr(org, '/'), *dashes = strstr(org, "--");
    if (!dashes || dashes > end)
        return xformat("%.*s", (int)(end - org), org);
    return xformat("%.*s/%.*s", (int)(dashes - org), org, (int)(end - dashes - 2), dashes + 2);
}

static char *name_of_file(const char *path)
{
    char *name = xstrdup(file_name_in(path)), *suffix = strrchr(name, '.');
    if (suffix && !strcasecmp(suffix, ".gguf"))
        *suffix = '\0';
    return name;
}

char *model_name_of(const char *source)
{
    if (!file_is_directory(source))
        return file_exists(source) ? name_of_file(source) : xstrdup(source);
    char *folder = realpath(source, NULL);
    char *name = folder ? name_of_folder(folder) : name_of_file(source);
    free(folder);
    return name;
}

struct plain_name {
    char text[MAX_MODEL_NAME + 1];
};

/* Less all that goes without saying. */
static struct plain_name plain(struct str name)
{
    static const char latest[] = ":latest";
    size_t prefix = strlen(OLLAMA_PREFIX), suffix = strlen(latest);
    if (name.length > suffix && !strncasecmp(name.data + name.length - suffix, latest, suffix))
        name.length -= suffix;
    if (name.length > prefix && !strncasecmp(name.data, OLLAMA_PREFIX, prefix))
        name = str_slice(name, prefix, name.length);
    struct plain_name plain;
    snprintf(plain.text, sizeof plain.text, "%.*s", STR_ARGS(name));
    struct hub_name hub;
    if (hub_name_parse(plain.text, &hub, &(struct error){0}))
        snprintf(plain.text, sizeof plain.text, "%s%s%s", hub.repository, *hub.tag ? ":" : "", hub.tag);
    return plain;
}

enum name_match model_name_match(struct str given, const char *name)
{
    if (str_equal(given, str_from(name)))
        return NAME_EQUAL;
    if (given.length > MAX_MODEL_NAME || memchr(given.data, 0, given.length))
        return NAME_DIFFERS;
    struct plain_name short_form = plain(given), long_form = plain(str_from(name));
    size_t length = strlen(short_form.text);
    if (strncasecmp(short_form.text, long_form.text, length) != 0)
        return NAME_DIFFERS;
    return !long_form.text[length] ? NAME_RESPELLED : long_form.text[length] == ':' ? NAME_LACKS_TAG : NAME_DIFFERS;
}
