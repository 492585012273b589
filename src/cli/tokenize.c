#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "chat/model_text.h"
#include "cli/commands.h"
#include "hub/hub.h"

static bool read_input(struct buffer *input, struct error *err)
{
    char chunk[1 << 16];
    for (size_t length; (length = fread(chunk, 1, sizeof chunk, stdin));)
        buffer_append(input, chunk, length);
    return !ferror(stdin) || failure(err, "cannot read standard input: %s", strerror(errno));
}

static bool print_ids(const struct model_text *text, struct error *err)
{
    struct buffer input = {0};
    struct token_list tokens = {0};
    bool ok = read_input(&input, err) && model_text_encode_raw(text, buffer_str(&input), &tokens, err);
    if (ok) {
        putchar('[');
        for (size_t i = 0; i < tokens.count; i++)
            printf(i ? ", %d" : "%d", tokens.ids[i]);
        puts("]");
    }
    buffer_free(&input);
    free(tokens.ids);
    return ok;
}

static bool run(const struct command *command, int argc, char **argv, struct error *err)
{
    struct arguments arguments = {.min_operands = 1, .max_operands = 1};
    if (!arguments_parse(&arguments, command, argc, argv, err))
        return false;
    char *path = hub_resolve(arguments.operands[0], err);
    struct model_text *text = path ? model_text_open(path, err) : NULL;
    bool ok = text && print_ids(text, err);
    model_text_close(text);
    free(path);
    return ok;
}

const struct command tokenize_command = {"tokenize", "MODEL", "Turn text on standard input into a JSON array of ids",
                                         run};
