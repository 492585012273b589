/* Errors that a user can act on. A function that can fail takes a `struct error *` last, and returns false or NULL. */
#pragma once

#include <stdbool.h>

/* Decides the exit code and the HTTP status. */
enum error_kind {
    ERROR_FAILED,    /* the machine, a file or the network let us down */
    ERROR_INVALID,   /* the user asked for something wrong: exit 2, HTTP 400 */
    ERROR_TOO_LONG,  /* the prompt does not fit the context */
    ERROR_NOT_FOUND, /* a file, a repository or a stored response */
    ERROR_BUSY,      /* try again later */
    ERROR_INTERRUPTED,
};

struct error {
    enum error_kind kind;
    char message[1024];
};

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

PRINTF_LIKE(3) void error_set(struct error *err, enum error_kind kind, const char *format, ...);

/* Puts "context: " before the message, and keeps the kind. */
PRINTF_LIKE(2) void error_prefix(struct error *err, const char *format, ...);

/* For `return failure(err, ...)`. Macros, so that static analysis sees the false. */
#define failure(err, ...) failure_as(err, ERROR_FAILED, __VA_ARGS__)
#define failure_as(err, kind, ...)                                                                                     \
    __extension__({                                                                                                    \
        error_set(err, kind, __VA_ARGS__);                                                                             \
        (bool)false;                                                                                                   \
    })
