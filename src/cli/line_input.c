#include "cli/line_input.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef ROTON_LIBEDIT
#include <editline/readline.h>
#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <stdbool.h>
#include <termios.h>
#include <unistd.h>

#include "base/alloc.h"

static const int leaving_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
static struct sigaction usual_actions[NSIG];
static struct termios shell_modes;

/* In place of libedit's handler, which sends the signal on to the whole process group. */
static void leave_terminal(int number)
{
    struct termios editing_modes;
    struct sigaction own;
    tcgetattr(STDIN_FILENO, &editing_modes);
    tcsetattr(STDIN_FILENO, TCSANOW, &shell_modes);
    sigaction(number, &usual_actions[number], &own);
    raise(number); /* returns when a stopped program is continued */
    sigaction(number, &own, NULL);
    tcsetattr(STDIN_FILENO, TCSANOW, &editing_modes);
}

static char *edit_line(const char *prompt)
{
    struct sigaction own = {.sa_handler = leave_terminal, .sa_flags = SA_RESTART | SA_NODEFER};
    const int *end = leaving_signals + COUNT_OF(leaving_signals);
    tcgetattr(STDIN_FILENO, &shell_modes);
    for (const int *number = leaving_signals; number < end; number++)
        sigaction(*number, &own, &usual_actions[*number]);
    char *line = readline(prompt);
    for (const int *number = leaving_signals; number < end; number++)
        sigaction(*number, &usual_actions[*number], NULL);
    return line;
}

char *line_input_read(const char *prompt)
{
    if (strcmp(nl_langinfo(CODESET), "UTF-8") != 0) /* in any other locale, libedit drops what is not ASCII */
        setlocale(LC_CTYPE, "C.UTF-8");
    rl_outstream = stderr;
    rl_inhibit_completion = 1;
    rl_catch_signals = 0;
    static bool started;
    if (started)
        rl_resize_terminal();
    started = true;
    char *line = edit_line(prompt);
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
