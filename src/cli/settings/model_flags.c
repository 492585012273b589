#include "cli/settings/model_flags.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "hub/hub.h"

void model_flags_offer(struct model_flags *model, struct flag_table *table)
{
    struct backend_options *backend = &model->options.backend;
    const struct flag flags[] = {
        {"backend", FLAG_CHOICE, &backend->name, "auto|cpu|cuda|vulkan", "where to run; auto takes a usable GPU", 0, 0},
        {"threads", FLAG_INT, &backend->threads, "N", "CPU threads (default: the cores this process may use)", 1, 1024},
        {"context", FLAG_TOKENS, &model->context, "N", "tokens of context, such as 32k (default: the most that fit)", 1,
         1 << 24},
        {"quantize", FLAG_CHOICE, &model->quantize, "q4|q8", "quantise 16-bit weights while loading", 0, 0},
        {"gpu-memory", FLAG_SIZE, &backend->gpu_memory, "SIZE", "use at most this much of each GPU's memory", 0, 0},
        {"devices", FLAG_TEXT, &model->devices, "N,N...", "split over these GPUs (default: as many as needed)", 0, 0},
        {"kernels", FLAG_TEXT, &backend->kernels, "NAME", "force an instruction set or GPU path", 0, 0},
        {"draft", FLAG_DRAFT, &model->draft, "auto|off|lookup|mtp|MODEL", "how to guess tokens ahead; no reply changes",
         0, 0},
        {"draft-depth", FLAG_INT, &model->drafts.depth, "N", "always guess this many (default: as many as pay)", 1,
         MAX_DRAFTS},
        {"draft-leaves", FLAG_INT, &model->drafts.leaves, "N", "with --draft-depth, also try this many runners-up", 1,
         MAX_STEP_LEAVES},
        {"kv", FLAG_CHOICE, &model->kv, "16|8|4", "bits of each cached key and value", 0, 0},
        {0},
    };
    flag_table_add(table, flags);
}

/* A drafter model joins lookup, in the place of the model's own predictor. */
static bool choose_drafter(struct model_flags *model, struct error *err)
{
    static const enum draft_method methods[] = {DRAFT_AUTO, DRAFT_OFF, DRAFT_LOOKUP, DRAFT_MTP};
    int choice = flag_choice(DRAFT_METHODS, model->draft);
    model->drafts.method = choice < 0 ? DRAFT_AUTO : methods[choice];
    if (choice >= 0)
        return true;
    char *path = hub_resolve_weights(model->draft, err);
    if (!path)
        return false;
    snprintf(model->drafter, sizeof model->drafter, "%s", path);
    free(path);
    model->options.drafter = model->drafter;
    model->options.drafter_quantize =
        model->options.quantize ? model->options.quantize : QUANTIZE_Q8; /* no reply changes */
    return true;
}

static bool read_devices(const char *text, struct card_list *cards, struct error *err)
{
    *cards = (struct card_list){0};
    for (const char *next = text; cards->count < MAX_CARDS;) {
        int length = 0;
        if (sscanf(next, " %3d %n", &cards->ordinals[cards->count], &length) != 1 ||
            cards->ordinals[cards->count++] < 0)
            break;
        if (!next[length])
            return true;
        if (next[length] != ',')
            break;
        next += length + 1;
    }
    return failure_as(err, ERROR_INVALID, "--devices takes up to %d GPUs' numbers, such as 0,1, not '%s'", MAX_CARDS,
                      text);
}

bool model_flags_finish(struct model_flags *model, struct error *err)
{
    if (model->quantize)
        model->options.quantize = strcasecmp(model->quantize, "q4") ? QUANTIZE_Q8 : QUANTIZE_Q4;
    model->options.backend.kv_bits = model->kv ? (int)strtol(model->kv, NULL, 10) : 0;
    model->options.context = model->context;
    if (model->devices && !read_devices(model->devices, &model->options.backend.cards, err))
        return false;
    return !model->draft || choose_drafter(model, err);
}
