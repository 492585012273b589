/* How to start an agent: its command line, its environment, and files in a folder of Roton's own. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* Owns its strings, and ends with NULL once it has any. */
struct word_list {
    char **words;
    size_t count, capacity;
};

struct plan {
    char *folder; /* lasts, so that an agent which keeps its sessions there can resume them */
    struct word_list arguments, environment;
};

/* Starts from this process's environment. Close it even if this fails. */
bool plan_open(struct plan *plan, const char *agent, struct error *err);
void plan_close(struct plan *plan);

void plan_add_argument(struct plan *plan, const char *argument);
void plan_set_variable(struct plan *plan, const char *name, const char *value);

/* Merges a JSON object into a file in the folder, so that what the agent has saved there stays. */
bool plan_write_settings(const struct plan *plan, const char *name, struct str json, struct error *err);

/* Runs the agent on this terminal, and waits for it. Fails unless it exits with 0. */
bool plan_run(const struct plan *plan, struct error *err);
