/* Perplexity on a text, and the distance from a reference model. The text is cut into windows that each start from an
 * empty state, and every token but a window's first is scored. */
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/file.h"
#include "cli/commands.h"
#include "cli/text_input.h"
#include "hub/hub.h"
#include "model/scoring.h"
#include "tokenizer/tokenizer.h"

enum { DEFAULT_WINDOW = 512, STEP_ROWS = 64 };

struct subject {
    struct token_list tokens;
    struct model *model;
    struct scorer *scorer;
    double surprise; /* summed, in nats */
};

struct evaluation {
    struct subject tested, reference; /* the reference's model may be NULL */
    int window;
    size_t scored, agreed;
    double divergence; /* summed */
};

static bool tokenize(const char *path, struct str text, struct token_list *tokens, struct error *err)
{
    struct tokenizer *tokenizer = tokenizer_open(path, err);
    if (!tokenizer)
        return false;
    bool ok = tokenizer_encode(tokenizer, text, tokens, err);
    tokenizer_close(tokenizer);
    return ok && (tokens->count > 1 || failure(err, "the text needs at least two tokens"));
}

static bool open_subject(struct subject *subject, const char *name, const struct model_options *options,
                         struct str text, int window, struct error *err)
{
    char *path = hub_resolve(name, err);
    subject->model = path ? model_load(path, options, err) : NULL;
    bool ok = subject->model && tokenize(path, text, &subject->tokens, err);
    free(path);
    if (!ok)
        return false;
    if (window > subject->model->max_context)
        return failure_as(err, ERROR_INVALID, "%s has a context of %d tokens; give --context at most that", name,
                          subject->model->max_context);
    subject->scorer = scorer_new(subject->model, window, STEP_ROWS, err);
    return subject->scorer;
}

static void close_subject(struct subject *subject)
{
    scorer_free(subject->scorer);
    model_free(subject->model);
    free(subject->tokens.ids);
}

static bool check_comparable(const struct subject *a, const struct subject *b, struct error *err)
{
    if (a->model->vocabulary == b->model->vocabulary && a->tokens.count == b->tokens.count &&
        !memcmp(a->tokens.ids, b->tokens.ids, a->tokens.count * sizeof *a->tokens.ids))
        return true;
    return failure(err, "the reference has another vocabulary, so its predictions cannot be compared");
}

struct prediction {
    const float *logits;
    int likeliest;
    double normalizer; /* logit - normalizer is the log-probability */
};

static struct prediction predict(const float *logits, int vocabulary)
{
    int best = 0;
    for (int i = 1; i < vocabulary; i++)
        best = logits[i] > logits[best] ? i : best;
    double sum = 0;
    for (int i = 0; i < vocabulary; i++)
        sum += expf(logits[i] - logits[best]);
    return (struct prediction){logits, best, logits[best] + log(sum)};
}

static void score_row(struct evaluation *evaluation, const float *logits, const float *reference_logits, int32_t next)
{
    int vocabulary = evaluation->tested.model->vocabulary;
    struct prediction tested = predict(logits, vocabulary);
    evaluation->tested.surprise += tested.normalizer - logits[next];
    evaluation->scored++;
    if (!reference_logits)
        return;
    struct prediction reference = predict(reference_logits, vocabulary);
    evaluation->reference.surprise += reference.normalizer - reference_logits[next];
    evaluation->agreed += tested.likeliest == reference.likeliest;
    for (int i = 0; i < vocabulary; i++) {
        double expected = reference_logits[i] - reference.normalizer;
        evaluation->divergence += expf((float)expected) * (expected - (logits[i] - tested.normalizer));
    }
}

static bool score_window(struct evaluation *evaluation, const int32_t *tokens, int count, struct error *err)
{
    size_t vocabulary = (size_t)evaluation->tested.model->vocabulary;
    struct scorer *reference = evaluation->reference.scorer;
    for (int position = 0; position < count; position += STEP_ROWS) {
        int rows = MIN(STEP_ROWS, count - position);
        const float *logits = scorer_run(evaluation->tested.scorer, tokens + position, position, rows, 0, err);
        const float *expected =
            logits && reference ? scorer_run(reference, tokens + position, position, rows, 0, err) : NULL;
        if (!logits || (reference && !expected))
            return false;
        for (int i = 0; i < rows && position + i + 1 < count; i++)
            score_row(evaluation, logits + i * vocabulary, expected ? expected + i * vocabulary : NULL,
                      tokens[position + i + 1]);
    }
    return true;
}

static bool score_text(struct evaluation *evaluation, size_t limit, struct error *err)
{
    const struct token_list *tokens = &evaluation->tested.tokens;
    size_t count = MIN(tokens->count, limit), window = (size_t)evaluation->window;
    for (size_t i = 0; i < count; i++)
        if (tokens->ids[i] >= evaluation->tested.model->vocabulary)
            return failure(err, "the tokenizer gives token %d, which the model does not have", tokens->ids[i]);
    for (size_t start = 0; start < count; start += window)
        if (!score_window(evaluation, tokens->ids + start, (int)MIN(window, count - start), err))
            return false;
    double total = exp((evaluation->tested.surprise + evaluation->reference.surprise) / (double)evaluation->scored);
    return isfinite(total) || failure(err, "the logits are not finite; the weights are damaged");
}

static void print_results(const struct evaluation *evaluation, bool json)
{
    double count = (double)evaluation->scored;
    const struct {
        const char *key, *label;
        double value;
    } results[] = {
        {"perplexity", "perplexity", exp(evaluation->tested.surprise / count)},
        {"reference_perplexity", "reference perplexity", exp(evaluation->reference.surprise / count)},
        {"kl_divergence", "mean KL divergence", evaluation->divergence / count},
        {"top1_agreement", "top-1 agreement", (double)evaluation->agreed / count},
    };
    printf(json ? "{\"tokens\": %zu" : "scored tokens         %zu\n", evaluation->scored);
    for (size_t i = 0; i < (evaluation->reference.model ? COUNT_OF(results) : 1); i++)
        printf(json ? ", \"%s\": %.6g" : "%-21s %.6g\n", json ? results[i].key : results[i].label, results[i].value);
    if (json)
        puts("}");
}

static bool run_eval(const struct command *command, int argc, char **argv, struct error *err)
{
    const char *text_path = NULL, *reference = NULL;
    int limit = INT_MAX;
    bool json = false;
    const struct flag flags[] = {
        {"text", FLAG_TEXT, &text_path, "FILE", "the text to score, in windows of --context (default 512)", 0, 0},
        {"reference", FLAG_TEXT, &reference, "MODEL", "compare with this model, without --quantize and --kv", 0, 0},
        {"tokens", FLAG_TOKENS, &limit, "N", "use only the text's first N tokens", 2, INT_MAX},
        {"json", FLAG_SWITCH, &json, NULL, "print one JSON object", 0, 0},
        {0},
    };
    struct model_flags model = {0};
    struct arguments arguments = {.flags = flags, .model = &model, .min_operands = 1, .max_operands = 1};
    if (!arguments_parse(&arguments, command, argc, argv, err))
        return false;
    if (!text_path)
        return failure_as(err, ERROR_INVALID, "eval needs --text FILE");
    if (model.context == 1)
        return failure_as(err, ERROR_INVALID, "eval needs a --context of at least 2");

    struct evaluation evaluation = {.window = model.context ? model.context : DEFAULT_WINDOW};
    struct buffer text = {0};
    bool ok = file_read_text(text_path, &text, err);
    text_input_warn_if_invalid(buffer_str(&text), text_path);
    ok = ok && open_subject(&evaluation.tested, arguments.operands[0], &model.options, buffer_str(&text),
                            evaluation.window, err);
    model.options.quantize = QUANTIZE_NONE;
    model.options.backend.kv_bits = 0;
    if (ok && reference)
        ok =
            open_subject(&evaluation.reference, reference, &model.options, buffer_str(&text), evaluation.window, err) &&
            check_comparable(&evaluation.tested, &evaluation.reference, err);
    ok = ok && score_text(&evaluation, (size_t)limit, err);
    if (ok)
        print_results(&evaluation, json);
    close_subject(&evaluation.tested);
    close_subject(&evaluation.reference);
    buffer_free(&text);
    return ok;
}

const struct command eval_command = {"eval", "MODEL --text FILE",
                                     "Measure perplexity, or the distance from a reference", run_eval};
