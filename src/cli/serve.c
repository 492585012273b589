#include <signal.h>
#include <unistd.h>

#include "base/doorbell.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/serving.h"

/* After a device failure, long enough for a load balancer to see /health fail and for clients to get their 503. */
enum { FAILURE_NOTICE_SECONDS = 2 };

static struct doorbell signalled;
static volatile sig_atomic_t first_signal;

static void on_signal(int number)
{
    if (first_signal) /* asked twice: the cache is safe against an end at any moment */
        _exit(128 + number);
    first_signal = number;
    doorbell_ring(signalled);
}

static void catch_signals(void)
{
    signalled = doorbell_open();
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

static bool await_signal(int seconds)
{
    doorbell_await(signalled, 1000 * seconds);
    return first_signal;
}

/* Returns false if the device failed first. Only a new process recovers from that, so a supervisor must see an exit. */
static bool run_until_signalled(struct registry *models, struct error *err)
{
    while (!await_signal(1)) {
        if (registry_failed(models, err)) {
            await_signal(FAILURE_NOTICE_SECONDS);
            break;
        }
    }
    if (!registry_failed(models, err))
        return true;
    error_prefix(err, "the device has failed");
    err->kind = ERROR_FAILED;
    return false;
}

static bool serve(const struct command *command, int argc, char **argv, struct error *err)
{
    struct serving serving = {0};
    struct flag_table table = {0};
    struct arguments arguments = {.max_operands = argc};
    serving_offer(&serving, &table, &arguments);
    bool served = arguments_parse(&arguments, command, argc, argv, err) && settings_load(&serving.settings, err) &&
                  serving_start(&serving, (const char *const *)arguments.operands, arguments.operand_count, err);
    if (served) {
        catch_signals();
        serving_announce(&serving);
        served = run_until_signalled(serving.api.models, err);
    }
    bool drain = served && first_signal == SIGTERM;
    if (served)
        log_info("Stopping%s", drain ? " once the running replies have finished" : "");
    serving_stop(&serving, drain);
    return served && (drain || failure_as(err, ERROR_INTERRUPTED, "interrupted"));
}

const struct command serve_command = {"serve", "[MODEL...]", "Serve these models, or all that are downloaded", serve};
