#include "engine/edits.h"

#include <stdlib.h>

#include "base/alloc.h"

static bool penalises(struct penalties penalties)
{
    return penalties.presence != 0 || penalties.frequency != 0 || penalties.repetition != 1;
}

static int index_of(struct edits *edits, int32_t token)
{
    if (!edits->indexes[token]) {
        edits->items[edits->count] = (struct logit_edit){.token = token, .repetition = 1};
        edits->indexes[token] = ++edits->count;
    }
    return edits->indexes[token] - 1;
}

void edits_init(struct edits *edits, const struct generation_request *request, int max_reply, int vocabulary)
{
    *edits = (struct edits){.penalties = request->penalties};
    if (!penalises(request->penalties) && !request->bias_count)
        return;
    size_t capacity = MIN((size_t)vocabulary, (size_t)request->token_count + request->bias_count + max_reply);
    edits->items = xcalloc(capacity, sizeof *edits->items);
    edits->histories = xcalloc(capacity, sizeof *edits->histories);
    edits->indexes = xcalloc(vocabulary, sizeof *edits->indexes);
    for (int i = 0; i < request->bias_count; i++) {
        int index = index_of(edits, request->biases[i].token);
        edits->items[index].add = edits->histories[index].bias += request->biases[i].bias;
    }
    for (int i = 0; i < request->token_count && request->penalties.repetition != 1; i++)
        edits->items[index_of(edits, request->tokens[i])].repetition = request->penalties.repetition;
}

void edits_free(struct edits *edits)
{
    free(edits->items);
    free(edits->histories);
    free(edits->indexes);
}

void edits_add_reply_token(struct edits *edits, int32_t token)
{
    struct penalties penalties = edits->penalties;
    if (!penalises(penalties))
        return;
    int index = index_of(edits, token);
    struct edit_history *history = &edits->histories[index];
    history->uses++;
    edits->items[index].repetition = penalties.repetition;
    edits->items[index].add = history->bias - penalties.presence - penalties.frequency * (float)history->uses;
}
