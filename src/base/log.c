#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

static log_sink *current_sink;

void log_set_sink(log_sink *sink)
{
    current_sink = sink;
}

void log_write(enum log_level level, const char *format, ...)
{
    if (!current_sink)
        return;
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    /* Names come from model files and requests, and must not steer the terminal. */
    for (char *c = line; *c; c++)
        if (((unsigned char)*c < ' ' && *c != '\n') || *c == '\x7f')
            *c = '?';
    current_sink(level, line);
}
