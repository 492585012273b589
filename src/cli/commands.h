/* Every command, in the order that --help lists them. Each is defined in the file of its name, as NAME_command. */
#pragma once

#include "cli/command.h"

#define COMMANDS(X)                                                                                                    \
    X(serve) X(run) X(launch) X(doctor) X(pull) X(list) X(rm) X(cache) X(bench) X(check) X(eval) X(tokenize)

#define DECLARE_COMMAND(name) extern const struct command name##_command;
COMMANDS(DECLARE_COMMAND)
