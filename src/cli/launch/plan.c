#include "cli/launch/plan.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/json.h"
#include "hub/store.h"

extern char **environ; // NOLINT(readability-redundant-declaration): only glibc's headers declare it

static void add_word(struct word_list *list, char *word)
{
    list->words = xgrow(list->words, &list->capacity, list->count + 2, sizeof *list->words);
    list->words[list->count++] = word;
    list->words[list->count] = NULL;
}

static void free_words(struct word_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->words[i]);
    free(list->words);
}

bool plan_open(struct plan *plan, const char *agent, struct error *err)
{
    *plan = (struct plan){0};
    plan_add_argument(plan, agent);
    for (char **variable = environ; *variable; variable++)
        add_word(&plan->environment, xstrdup(*variable));

    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (state && *state)
        plan->folder = xformat("%s/roton/agents/%s", state, agent);
    else if (home && *home)
        plan->folder = xformat("%s/.local/state/roton/agents/%s", home, agent);
    else
        return failure(err, "neither HOME nor XDG_STATE_HOME is set");
    return true;
}

void plan_close(struct plan *plan)
{
    free_words(&plan->arguments);
    free_words(&plan->environment);
    free(plan->folder);
}

void plan_add_argument(struct plan *plan, const char *argument)
{
    add_word(&plan->arguments, xstrdup(argument));
}

void plan_set_variable(struct plan *plan, const char *name, const char *value)
{
    char *variable = xformat("%s=%s", name, value);
    for (size_t i = 0; i < plan->environment.count; i++) {
        char **old = &plan->environment.words[i];
        if (!strncmp(*old, variable, strlen(name) + 1)) {
            free(*old);
            *old = variable;
            return;
        }
    }
    add_word(&plan->environment, variable);
}

static void merge(struct json_object *into, struct json_object *from)
{
    struct json_object_iter member;
    json_object_object_foreachC(from, member)
    {
        struct json_object *old = json_get(into, member.key);
        if (json_object_is_type(old, json_type_object) && json_object_is_type(member.val, json_type_object))
            merge(old, member.val);
        else
            json_object_object_add(into, member.key, json_object_get(member.val));
    }
}

/* Readable by its owner alone, since it may hold the key. */
static bool replace_file(const char *path, struct json_object *content, struct error *err)
{
    char *draft = xformat("%s.XXXXXX", path);
    int fd = mkstemp(draft);
    bool written = fd >= 0 && !json_object_to_fd(fd, content, JSON_C_TO_STRING_PRETTY) && !rename(draft, path);
    if (!written) {
        error_set(err, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
        unlink(draft);
    }
    if (fd >= 0)
        close(fd);
    free(draft);
    return written;
}

bool plan_write_settings(const struct plan *plan, const char *name, struct str json, struct error *err)
{
    char *path = xformat("%s/%s", plan->folder, name);
    struct json_object *ours = NULL, *settings = NULL;
    if (store_make_parents(path, err) && json_parse(json, &ours, err)) {
        chmod(plan->folder, 0700);
        settings = access(path, F_OK) ? json_object_new_object() : json_read_file(path, err);
    }
    if (settings)
        merge(settings, ours);
    bool written = settings && replace_file(path, settings, err);
    json_object_put(settings);
    json_object_put(ours);
    free(path);
    return written;
}

static volatile sig_atomic_t agent_pid;

/* The terminal sends Ctrl-C to the agent too, where it often only cancels a turn, so it must not end the server. */
static void pass_on(int number)
{
    if (number != SIGINT && agent_pid)
        kill(agent_pid, number);
}

/* A server in this process ignores some signals, and the agent must not inherit that. */
static int spawn(const struct plan *plan, pid_t *pid)
{
    sigset_t ignored;
    sigemptyset(&ignored);
    sigaddset(&ignored, SIGPIPE);
    sigaddset(&ignored, SIGXFSZ);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &ignored);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
    char *const *arguments = plan->arguments.words;
    int status = posix_spawnp(pid, arguments[0], NULL, &attributes, arguments, plan->environment.words);
    posix_spawnattr_destroy(&attributes);
    return status;
}

static int await_agent(pid_t pid)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction old[COUNT_OF(signals)];
    agent_pid = pid;
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = pass_on, .sa_flags = SA_RESTART}, &old[i]);
    int status = 0;
    waitpid(pid, &status, 0);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &old[i], NULL);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

bool plan_run(const struct plan *plan, struct error *err)
{
    const char *program = plan->arguments.words[0];
    pid_t pid;
    int fault = spawn(plan, &pid);
    if (fault)
        return failure(err, "cannot start %s: %s", program, strerror(fault));
    int code = await_agent(pid);
    if (code)
        error_set(err, code == 128 + SIGINT ? ERROR_INTERRUPTED : ERROR_FAILED, "%s exited with %d", program, code);
    return !code;
}
