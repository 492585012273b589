#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/log.h"
#include "cli/commands.h"
#include "hub/hub.h"
#include "hub/name.h"
#include "hub/progress.h"

static void print_models(void)
{
    size_t count, width = 0;
    struct hub_model *models = hub_list(&count);
    for (size_t i = 0; i < count; i++)
        width = MAX(width, strlen(models[i].name));
    for (size_t i = 0; i < count; i++)
        printf("%-*s  %8s%s\n", (int)width, models[i].name, describe_size((double)models[i].bytes).text,
               models[i].partial ? "  unfinished" : "");
    if (!count)
        log_info("the cache has no models; 'roton list --aliases' shows some to pull");
    hub_list_free(models, count);
}

static bool run_list(const struct command *command, int argc, char **argv, struct error *err)
{
    bool aliases = false;
    const struct flag flags[] = {
        {.name = "aliases", .type = FLAG_SWITCH, .value = &aliases, .help = "list the short names of models instead"},
        {0},
    };
    struct arguments arguments = {.flags = flags};
    if (!arguments_parse(&arguments, command, argc, argv, err))
        return false;
    if (aliases)
        for (const struct hub_alias *entry = hub_aliases; entry->alias; entry++)
            printf("%-14s %s\n", entry->alias, entry->repository);
    else
        print_models();
    return true;
}

const struct command list_command = {"list", "", "List the downloaded models", run_list};
