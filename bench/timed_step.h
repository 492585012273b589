/* The command line and the made-up steps of the benchmarks that time a GPU's kernels. */
#pragma once

#include "model/model.h"

struct step_bench {
    const char *program, *backend;
    bool (*report)(struct model *model, struct step *step, struct error *err);
    void (*describe)(void); /* adds to the first line; or NULL */
};

/* Takes [OPTIONS] MODEL STEP..., and reports on each step. */
int timed_step_main(const struct step_bench *bench, int argc, char **argv);

/* The median of up to half a second of runs, or 0 on failure. */
double timed_step_seconds(struct model *model, struct step *step, struct error *err);
