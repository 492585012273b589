#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/serving.h"

static sem_t signalled;
static volatile sig_atomic_t first_signal;

static void on_signal(int number)
{
    if (first_signal) /* asked twice: the cache is safe against an end at any moment */
        _exit(128 + number);
    first_signal = number;
    sem_post(&signalled);
}

static void catch_signals(void)
{
    sem_init(&signalled, 0, 0);
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

static bool serve(const struct command *command, int argc, char **argv, struct error *err)
{
    struct serving serving;
    struct flag flags[SERVING_FLAG_COUNT + 1] = {0};
    serving_init(&serving, flags);
    struct arguments arguments = {.flags = flags, .model = &serving.model, .min_operands = 1, .max_operands = 1};
    if (!arguments_parse(&arguments, command, argc, argv, err) || !serving_start(&serving, arguments.operands[0], err))
        return false;

    catch_signals();
    serving_announce(&serving);
    while (sem_wait(&signalled))
        continue;
    bool drain = first_signal == SIGTERM;
    log_info("Stopping%s", drain ? " once the running replies have finished" : "");
    serving_stop(&serving, drain);
    return drain || failure_as(err, ERROR_INTERRUPTED, "interrupted");
}

const struct command serve_command = {"serve", "MODEL", "Serve the OpenAI, Anthropic and Ollama APIs", serve};
