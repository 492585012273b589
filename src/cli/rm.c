#include "base/log.h"
#include "cli/commands.h"
#include "hub/hub.h"
#include "hub/progress.h"

static bool run_rm(const struct command *command, int argc, char **argv, struct error *err)
{
    struct arguments arguments = {.min_operands = 1, .max_operands = 1};
    int64_t freed;
    if (!arguments_parse(&arguments, command, argc, argv, err) || !hub_remove(arguments.operands[0], &freed, err))
        return false;
    log_info("removed %s (%s)", arguments.operands[0], describe_size((double)freed).text);
    return true;
}

const struct command rm_command = {"rm", "MODEL", "Remove a downloaded model", run_rm};
