#include "model/draft_model.h"

#include "base/alloc.h"
#include "model/drafter.h"

enum { MAX_PADDING = 1024 }; /* by which the tables of one vocabulary differ from model to model */

static void read_padded_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    const struct matrix_source *table = source->context;
    table->read_row(table, MIN(row, table->rows - 1), out);
}

/* The larger model may sample one of its padding ids, which needs a row here. Any row will do. */
static void pad_table(struct matrix_source *table, struct matrix_source *unpadded, int rows)
{
    if (!table->rows || table->rows >= rows)
        return;
    *unpadded = *table;
    table->rows = rows, table->read_row = read_padded_row, table->release_rows = NULL, table->context = unpadded;
}

bool draft_model_fit(struct description *draft, int vocabulary, struct error *err)
{
    struct layer_spec *first = &draft->layers[0]->spec;
    if (draft->pooling)
        return failure(err, "it generates no text, so it cannot draft");
    if (first->streams.count)
        return failure(err, "a model with several residual streams cannot draft");
    if (draft->vocabulary < vocabulary - MAX_PADDING || draft->vocabulary > vocabulary + MAX_PADDING)
        return failure(err, "it has %d tokens and the model has %d, but the two must share a vocabulary",
                       draft->vocabulary, vocabulary);
    pad_table(&first->embedding.table, &draft->unpadded[0], vocabulary);
    pad_table(&first->embedding.token_inputs.table, &draft->unpadded[1], vocabulary);
    draft->layers[draft->layer_count - 1]->spec.head.first_tokens = drafted_tokens(draft->vocabulary);
    return true;
}

bool draft_model_has_state(const struct description *draft)
{
    for (int i = 0; i < draft->layer_count; i++) {
        enum layer_kind kind = draft->layers[i]->spec.kind;
        if (kind == LAYER_DELTA_NET || kind == LAYER_MAMBA || kind == LAYER_SHORT_CONV)
            return true;
    }
    return false;
}
