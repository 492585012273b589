/* dump_logits MODEL [--backend NAME] [--kernels NAME] [--threads N] [--quantize q4|q8] [--chunk ROWS] [--from POSITION]
 * [--kv 8] [--host-memory BYTES] [--cache-dir DIR]
 * Reads token ids as int32 on stdin, and writes the logits after each (from POSITION on) as float32. The tokens run
 * as one sequence, in steps of ROWS: 1 is decoding. The model's fingerprint and size go to stderr.
 * With `--draft mtp --chunk 1`, the logits are those of the model's predictor. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "model/scoring.h"

enum { MAX_TOKENS = 1 << 16 };

struct request {
    struct model_options options;
    int chunk, from;
};

static bool parse_option(const char *name, const char *value, struct request *request)
{
    int number = (int)strtol(value, NULL, 10);
    if (!strcmp(name, "--backend"))
        request->options.backend.name = value;
    else if (!strcmp(name, "--kernels"))
        request->options.backend.kernels = value;
    else if (!strcmp(name, "--threads"))
        request->options.backend.threads = number;
    else if (!strcmp(name, "--quantize"))
        request->options.quantize = strcmp(value, "q4") ? QUANTIZE_Q8 : QUANTIZE_Q4;
    else if (!strcmp(name, "--kv"))
        request->options.backend.kv_bits = number;
    else if (!strcmp(name, "--host-memory"))
        request->options.host_memory = (size_t)number;
    else if (!strcmp(name, "--draft"))
        request->options.mtp = !strcmp(value, "mtp");
    else if (!strcmp(name, "--cache-dir"))
        request->options.cache_dir = value, request->options.keep_quantized = true;
    else if (!strcmp(name, "--chunk"))
        request->chunk = number;
    else if (!strcmp(name, "--from"))
        request->from = number;
    else
        return false;
    return true;
}

/* On the scorer's pages and state, before it takes the token. */
static bool dump_draft(struct model *model, int32_t token, int position, struct error *err)
{
    static int32_t pages[MAX_TOKENS / PAGE_TOKENS];
    pages[position / PAGE_TOKENS] = position / PAGE_TOKENS;
    struct step_row row = {token, ROW_DECODE, .checkpoint = NO_STATE};
    struct step_span span = {1, position, pages, .state_in = position ? 0 : NO_STATE, .state_out = NO_STATE};
    struct step_output output = {.logits = xcalloc((size_t)model->vocabulary, sizeof(float))};
    bool ok = model_drafts_stepwise(model)
                  ? model_run_drafter(model, &(struct step){&row, &span, &output, 1, 1, .output_count = 1}, err)
                  : failure(err, "the model has no predictor");
    fwrite(output.logits, sizeof(float), (size_t)model->vocabulary, stdout);
    free(output.logits);
    return ok;
}

static bool dump(struct model *model, const struct request *request, struct error *err)
{
    static int32_t tokens[MAX_TOKENS];
    int count = (int)fread(tokens, sizeof *tokens, MAX_TOKENS, stdin);
    struct scorer *scorer = scorer_new(model, MAX(count, 1), request->chunk, err);
    bool ok = scorer;
    for (int position = 0; ok && position < count; position += request->chunk) {
        int rows = MIN(request->chunk, count - position), skipped = MIN(MAX(request->from - position, 0), rows);
        if (request->options.mtp) {
            ok = dump_draft(model, tokens[position], position, err) &&
                 scorer_run(scorer, tokens + position, position, rows, rows, err);
            continue;
        }
        const float *logits = scorer_run(scorer, tokens + position, position, rows, skipped, err);
        ok = logits;
        if (ok)
            fwrite(logits, sizeof *logits * (size_t)model->vocabulary, (size_t)(rows - skipped), stdout);
    }
    scorer_free(scorer);
    return ok;
}

int main(int argc, char **argv)
{
    struct request request = {.chunk = 64};
    if (argc % 2)
        return 2;
    for (int i = 2; i < argc; i += 2)
        if (!parse_option(argv[i], argv[i + 1], &request))
            return 2;
    struct error err;
    struct model *model = model_load(argv[1], &request.options, &err);
    bool ok = model && dump(model, &request, &err);
    if (ok)
        fprintf(stderr, "{\"fingerprint\": \"%016" PRIx64 "%016" PRIx64 "\", \"weight_bytes\": %zu}\n",
                model->fingerprint[0], model->fingerprint[1], model->backend->weight_bytes);
    else
        fprintf(stderr, "%s\n", err.message);
    model_free(model);
    return !ok;
}
