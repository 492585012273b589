/* What the commands show on the terminal. */
#pragma once

#include <stdio.h>

#include "base/buffer.h"
#include "base/log.h"

/* The log's sink. */
void console_log(enum log_level level, const char *line);
void console_show_errors_only(void);

/* For valid UTF-8 from a model. A terminal would obey escapes in it, so there they are shown instead. */
void console_print(FILE *stream, struct str text);
