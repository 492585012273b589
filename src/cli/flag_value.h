/* Reads the text given for a flag into the flag's value. */
#pragma once

#include "cli/command.h"

/* `text` must outlive the value. Not for switches, which take no text. */
bool flag_set_value(const struct flag *flag, const char *text, struct error *err);
