/* dump_drafts MODEL DRAFTER BACKEND REPLY_TOKENS LOGITS_FILE
 * Reads a prompt's ids as int32 on stdin, and has the engine answer it greedily with whole blocks of drafts. Prints the
 * reply, and each block's position and drafts, as JSON. The drafter's logits go to the file as float32. */
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "check/answer.h"
#include "model/block_drafting.h"

enum { MAX_TOKENS = 1 << 14 };

static struct model *model;
static struct backend_ops real_ops;
static FILE *logits_file;
static float *logits;
static int logit_rows;

static void watched_encode(struct backend *backend, struct step *step, struct layer *const *layers, int count)
{
    logit_rows = layers == model->draft_layers ? step->output_count : 0;
    for (int i = 0; i < logit_rows; i++)
        step->outputs[i].logits = logits + (size_t)i * (size_t)model->vocabulary;
    if (step->rows[step->row_count - 1].role == ROW_DRAFT) {
        printf("{\"position\": %d, \"drafts\": [", step->spans[0].position);
        for (int i = 1; i < step->row_count; i++)
            printf("%d%s", step->rows[i].token, i + 1 < step->row_count ? ", " : "]}\n");
    }
    real_ops.encode(backend, step, layers, count);
}

static bool watched_await(struct backend *backend, struct error *err)
{
    bool done = real_ops.await(backend, err);
    fwrite(logits, sizeof *logits * (size_t)model->vocabulary, (size_t)logit_rows, logits_file);
    return done;
}

static bool answer(int reply_tokens, struct error *err)
{
    static int32_t prompt[MAX_TOKENS];
    int count = (int)fread(prompt, sizeof *prompt, MAX_TOKENS, stdin);
    struct engine_options options = {.context = count + reply_tokens, .parallel = 1};
    options.drafts = (struct draft_options){.method = DRAFT_BLOCKS, .depth = model->blocks->rows - 1};
    struct engine *engine = engine_start(model, &options, err);
    struct answer *reply = engine ? answer_start(engine, plain_request(prompt, count, reply_tokens), 0, err) : NULL;
    bool answered = reply && answer_await(reply, err);
    for (int i = 0; answered && i < reply->count; i++)
        printf("%s%d%s", i ? "" : "[", reply->tokens[i].chosen.token, i + 1 < reply->count ? ", " : "]\n");
    if (reply)
        answer_free(reply);
    if (engine)
        engine_stop(engine);
    return answered;
}

int main(int argc, char **argv)
{
    if (argc != 6 || !(logits_file = fopen(argv[5], "wb")))
        return 2;
    struct error err;
    model = model_load(argv[1], &(struct model_options){.backend = {argv[3], .threads = 1}, .drafter = argv[2]}, &err);
    static struct backend_ops watched_ops;
    if (model) {
        logits = xcalloc(MAX_BLOCK_ROWS * (size_t)model->vocabulary, sizeof *logits);
        watched_ops = real_ops = *model->backend->ops;
        watched_ops.encode = watched_encode;
        watched_ops.await = watched_await;
        model->backend->ops = &watched_ops;
    }
    bool ok = model && answer((int)strtol(argv[4], NULL, 10), &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    model_free(model);
    free(logits);
    return fclose(logits_file) || !ok;
}
