/* check_digests CASE MODEL [--backend NAME] [--kernels NAME] [--quantize q4|q8] [--kv 8] [--draft mtp|DRAFTER]
 * [--gpu-memory MIB] [--tokens N]
 * Loads a checkpoint and holds its fingerprint, logits, KV pages and states to the golden digests. Then runs it in
 * random spans, which must give the same bits. Run it from the repository's root. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "model/block_drafting.h"
#include "model/model.h"
#include "support/golden.h"

struct loaded_model {
    struct test_model base;
    struct model *model;
};

static bool run(struct test_model *base, struct step *step, bool drafting, struct error *err)
{
    struct model *model = ((struct loaded_model *)base)->model;
    return drafting ? model_run_drafter(model, step, err) : model_run(model, step, err);
}

static bool parse_option(const char *name, const char *value, struct model_options *options, int *tokens)
{
    if (!strcmp(name, "--backend"))
        options->backend.name = value;
    else if (!strcmp(name, "--kernels"))
        options->backend.kernels = value;
    else if (!strcmp(name, "--quantize"))
        options->quantize = options->drafter_quantize = strcmp(value, "q4") ? QUANTIZE_Q8 : QUANTIZE_Q4;
    else if (!strcmp(name, "--kv"))
        options->backend.kv_bits = (int)strtol(value, NULL, 10);
    else if (!strcmp(name, "--draft") && !strcmp(value, "mtp"))
        options->mtp = true;
    else if (!strcmp(name, "--draft"))
        options->drafter = value;
    else if (!strcmp(name, "--gpu-memory"))
        options->backend.gpu_memory = strtoul(value, NULL, 10) << 20;
    else if (!strcmp(name, "--tokens"))
        *tokens = (int)strtol(value, NULL, 10);
    else
        return false;
    return true;
}

static bool check(const char *name, struct model *model, int tokens)
{
    struct loaded_model loaded = {{model->backend, run, NULL, model->vocabulary, .hidden = model->hidden}, model};
    loaded.base.block_rows = model->blocks ? model->blocks->rows : 0;
    loaded.base.draft_vocabulary = model->blocks || model_drafts_stepwise(model) ? model->vocabulary : 0;
    struct workload workload = {{tokens, DIVIDE_UP(tokens, 3), 3}, .max_rows = 128, .score_every = 1};
    struct outcome *plain = run_in_cuts(&loaded.base, &workload, NULL);
    struct outcome *random = run_randomly(&loaded.base, &workload, model->fingerprint[0]);

    char *full_name = xformat("%s/%016" PRIx64 "%016" PRIx64, name, model->fingerprint[0], model->fingerprint[1]);
    bool ok = matches_golden(full_name, model->backend, plain);
    ok &= outcome_has_same_bits(random, plain, "random spans");
    if (!outcome_is_finite(plain)) {
        puts("some logits are not finite");
        ok = false;
    }
    free(full_name);
    outcome_free(plain);
    outcome_free(random);
    return ok;
}

int main(int argc, char **argv)
{
    struct model_options options = {.backend = {.name = "cpu", .threads = 1}};
    int tokens = 150;
    if (argc < 3 || argc % 2 == 0)
        return 2;
    for (int i = 3; i < argc; i += 2)
        if (!parse_option(argv[i], argv[i + 1], &options, &tokens))
            return 2;
    struct error err;
    struct model *model = model_load(argv[2], &options, &err);
    if (!model) {
        puts(err.message);
        return 1;
    }
    bool lacks_mtp = options.mtp && !model_drafts_stepwise(model);
    if (lacks_mtp)
        puts("no MTP head was loaded");
    bool ok = !lacks_mtp && check(argv[1], model, tokens);
    model_free(model);
    return !ok;
}
