#include "cli/terminal_keys.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <termios.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/buffer.h"
#include "base/doorbell.h"

#define PASTE_START STR("\033[200~")
#define PASTE_END STR("\033[201~")

/* How long a paste may pause. Nobody types two keys that fast; within brackets, a slow connection is waited for. */
enum { BURST_GAP_MS = 10, BRACKETED_GAP_MS = 2000 };

static const int leaving_signals[] = {SIGHUP, SIGQUIT, SIGTERM, SIGTSTP};
static struct sigaction usual_actions[NSIG];
static struct termios shell_modes;
static bool brackets_asked;
static struct doorbell interrupts;

static struct {
    struct buffer bytes;
    size_t next;
    bool bracketed; /* `next` lies inside brackets */
} burst;

static void set_brackets(bool on)
{
    struct str request = on ? STR("\033[?2004h") : STR("\033[?2004l");
    if (brackets_asked && write(STDERR_FILENO, request.data, request.length) < 0)
        brackets_asked = false;
}

static void on_interrupt(int number)
{
    (void)number;
    doorbell_ring(interrupts);
}

static void leave_terminal(int number)
{
    struct termios own_modes;
    struct sigaction own_action;
    tcgetattr(STDIN_FILENO, &own_modes);
    tcsetattr(STDIN_FILENO, TCSANOW, &shell_modes);
    set_brackets(false);
    sigaction(number, &usual_actions[number], &own_action);
    raise(number); /* returns when a stopped program is continued */
    sigaction(number, &own_action, NULL);
    set_brackets(true);
    tcsetattr(STDIN_FILENO, TCSANOW, &own_modes);
}

void terminal_keys_open(bool ask_for_brackets)
{
    brackets_asked = ask_for_brackets;
    interrupts = doorbell_open();
    tcgetattr(STDIN_FILENO, &shell_modes);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART}, &usual_actions[SIGINT]);
    struct sigaction leave = {.sa_handler = leave_terminal, .sa_flags = SA_RESTART | SA_NODEFER};
    for (size_t i = 0; i < COUNT_OF(leaving_signals); i++)
        sigaction(leaving_signals[i], &leave, &usual_actions[leaving_signals[i]]);
    set_brackets(true);
}

void terminal_keys_close(void)
{
    set_brackets(false);
    for (size_t i = 0; i < COUNT_OF(leaving_signals); i++)
        sigaction(leaving_signals[i], &usual_actions[leaving_signals[i]], NULL);
    sigaction(SIGINT, &usual_actions[SIGINT], NULL);
    doorbell_close(interrupts);
    buffer_free(&burst.bytes);
}

static struct str unread(void)
{
    return str_slice(buffer_str(&burst.bytes), burst.next, burst.bytes.length);
}

static bool brackets_are_open(void)
{
    struct str all = buffer_str(&burst.bytes);
    const char *escape = str_last_byte(all, '\033');
    return escape && str_starts_with(str_slice(all, (size_t)(escape - all.data), all.length), PASTE_START);
}

/* Reads a whole paste at once. Between lines the editor puts the terminal back in line mode, which would echo the rest
 * of it and cut its long lines. Returns 0, KEYS_END or KEYS_INTERRUPTED. */
static int read_burst(void)
{
    buffer_truncate(&burst.bytes, 0);
    burst.next = 0;
    burst.bracketed = false;
    for (int timeout = -1;; timeout = brackets_are_open() ? BRACKETED_GAP_MS : BURST_GAP_MS) {
        struct pollfd sources[] = {{.fd = STDIN_FILENO, .events = POLLIN}, {.fd = interrupts.heard, .events = POLLIN}};
        int ready;
        while ((ready = poll(sources, COUNT_OF(sources), timeout)) < 0 && errno == EINTR)
            continue;
        if (ready > 0 && sources[1].revents) {
            doorbell_await(interrupts, 0);
            buffer_truncate(&burst.bytes, 0);
            return KEYS_INTERRUPTED;
        }
        char block[4096];
        ssize_t length = ready > 0 ? read(STDIN_FILENO, block, sizeof block) : 0;
        if (length <= 0)
            return burst.bytes.length ? 0 : KEYS_END;
        buffer_append(&burst.bytes, block, (size_t)length);
    }
}

static bool take(struct str text)
{
    bool found = str_starts_with(unread(), text);
    burst.next += found ? text.length : 0;
    return found;
}

static bool is_command_key(char byte)
{
    return (unsigned char)byte < ' ' ? byte != '\t' && byte != '\n' && byte != '\r' : byte == '\x7f';
}

int terminal_keys_next(void)
{
    for (;;) {
        int status = unread().length ? 0 : read_burst();
        if (status)
            return status;
        if (take(PASTE_START))
            burst.bracketed = true;
        else if (take(PASTE_END))
            burst.bracketed = false;
        else if (take(STR("\r\n")) || take(STR("\n\r")) || take(STR("\r"))) /* the editor's modes swap CR and LF */
            return '\n';
        else if (burst.bracketed && is_command_key(unread().data[0]))
            burst.next++;
        else
            return (unsigned char)burst.bytes.data[burst.next++];
    }
}

bool terminal_keys_pasting(void)
{
    return burst.bracketed || (unread().length && !is_command_key(unread().data[0]));
}
