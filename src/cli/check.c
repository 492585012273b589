/* roton check: shows on this machine that no way of computing a prompt changes a bit of the result. */
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/system.h"
#include "check/check.h"
#include "cli/commands.h"
#include "hub/hub.h"
#include "loader/sight.h"
#include "runtime/devices.h"

/* Weights are packed for their kernels, so each variant loads them again. */
static bool load_and_check(const char *path, const struct model_options *options, struct ledger *ledger,
                           struct error *err)
{
    struct model *model = model_load(path, options, err);
    if (!model)
        return false;
    const struct backend_options *backend = &options->backend;
    char *name =
        xformat("%s kernels on %d thread%s", backend->kernels, backend->threads, backend->threads == 1 ? "" : "s");
    bool ran = check_variant(model, ledger, name, err);
    free(name);
    model_free(model);
    return ran;
}

static bool check_cpu_variants(const char *path, struct model_options options, struct ledger *ledger, struct error *err)
{
    const char *kernels[16];
    int count = backend_kernel_names("cpu", kernels, COUNT_OF(kernels));
    int usual_threads = options.backend.threads ? options.backend.threads : system_default_threads();
    options.backend = (struct backend_options){.name = "cpu", .threads = usual_threads};
    for (int i = 0; i < count; i++) {
        options.backend.kernels = kernels[i];
        if (!load_and_check(path, &options, ledger, err))
            return false;
    }
    for (int threads = 1; threads <= 3; threads++) {
        options.backend.threads = threads;
        if (threads != usual_threads && !load_and_check(path, &options, ledger, err))
            return false;
    }
    return true;
}

static bool check_spilled(const char *path, struct model_options options, struct ledger *ledger, struct error *err)
{
    options.backend.kernels = options.backend.kernels ? options.backend.kernels : "integer";
    options.spills = true;
    struct model *model = model_load(path, &options, err);
    bool ran = model && check_variant(model, ledger, "coded matrices in main memory", err);
    if (model)
        model_free(model);
    return ran;
}

/* Takes the tower. Any token can stand for an image's, since their own embeddings go unused. */
static bool check_images(struct model *model, struct tower *tower, const struct model_options *options,
                         struct ledger *ledger, struct error *err)
{
    struct vision *vision = vision_open(tower, model, &options->backend, PAGE_TOKENS, err);
    bool ran = vision && check_cache(model, vision, ledger, err);
    vision_close(vision);
    return ran;
}

static bool check_model(const char *name, const char *path, struct model_options options, bool quick,
                        struct ledger *ledger, struct error *err)
{
    struct tower *tower;
    sight_read(name, path, &(struct vision_options){.image_tokens = MIN_IMAGE_TOKENS}, true, &tower, err);
    struct model_options own = options;
    own.backend.shared = tower;
    struct model *model = model_load(path, &own, err);
    if (!model) {
        tower_free(tower);
        return false;
    }
    printf("%s on %s\n", model->family, model->backend->description);
    bool on_cpu = !strcmp(model->backend->name, "cpu"), may_spill = model->backend->can.cpu_products;
    bool ran =
        check_steps(model, ledger, err) && check_cache(model, NULL, ledger, err) && check_drafts(model, ledger, err);
    if (ran && tower)
        ran = check_images(model, tower, &own, ledger, err);
    else
        tower_free(tower);
    model_free(model);
    if (ran && !quick && may_spill)
        return check_spilled(path, options, ledger, err);
    return ran && (quick || !on_cpu || check_cpu_variants(path, options, ledger, err));
}

static bool run(const struct command *command, int argc, char **argv, struct error *err)
{
    bool quick = false;
    const struct flag flags[] = {
        {"quick", FLAG_SWITCH, &quick, NULL, "leave out other instruction sets, thread counts and placements", 0, 0},
        {0},
    };
    struct model_flags model = {0};
    struct arguments arguments = {.flags = flags, .model = &model, .min_operands = 1, .max_operands = 1};
    if (!arguments_parse(&arguments, command, argc, argv, err))
        return false;
    char *path = hub_resolve(arguments.operands[0], err);
    if (!path)
        return false;
    model.options.mtp = drafts_want_mtp(model.drafts);
    struct ledger *ledger = ledger_new(stdout);
    bool ran = check_model(arguments.operands[0], path, model.options, quick, ledger, err);
    int failed = ledger_failed_trials(ledger);
    ledger_free(ledger);
    free(path);
    if (ran && failed)
        return failure(err, "%d of the trials failed: results are not exact on this machine", failed);
    return ran;
}

const struct command check_command = {"check", "MODEL", "Show that batching, cuts and the cache change no bit", run};
