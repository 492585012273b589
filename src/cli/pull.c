#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "hub/hub.h"

static bool run_pull(const struct command *command, int argc, char **argv, struct error *err)
{
    bool if_missing = false;
    const struct flag flags[] = {
        {.name = "if-missing", .type = FLAG_SWITCH, .value = &if_missing, .help = "keep a cached copy as it is"},
        {0},
    };
    struct arguments arguments = {.flags = flags, .min_operands = 1, .max_operands = 1};
    if (!arguments_parse(&arguments, command, argc, argv, err))
        return false;
    char *path = if_missing ? hub_resolve(arguments.operands[0], err) : hub_pull(arguments.operands[0], err);
    if (!path)
        return false;
    puts(path);
    free(path);
    return true;
}

const struct command pull_command = {"pull", "MODEL", "Download, update or repair a model, and print its path",
                                     run_pull};
