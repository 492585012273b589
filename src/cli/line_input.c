#include "cli/line_input.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef ROTON_LIBEDIT
#include <editline/readline.h>
#include <langinfo.h>
#include <locale.h>

char *line_input_read(const char *prompt)
{
    if (strcmp(nl_langinfo(CODESET), "UTF-8") != 0) /* in any other locale, libedit drops what is not ASCII */
        setlocale(LC_CTYPE, "C.UTF-8");
    rl_outstream = stderr;
    rl_inhibit_completion = 1;
    char *line = readline(prompt);
    if (line && *line)
        add_history(line);
    return line;
}

#else

char *line_input_read(const char *prompt)
{
    fputs(prompt, stderr);
    char *line = NULL;
    size_t capacity = 0;
    if (getline(&line, &capacity, stdin) < 0) {
        free(line);
        return NULL;
    }
    line[strcspn(line, "\r\n")] = '\0';
    return line;
}

#endif
