/* The parts that families are made of. Each adds one layer, from the tensors in the reader's scope. */
#pragma once

#include "model/rope.h"

struct attention_style {
    bool gated;
    bool head_norms;     /* of queries and keys */
    bool paired_in_gguf; /* GGUF orders query and key rows so that neighbours turn together */
    int head_size;       /* where the settings give none; 0 is hidden / heads */
    struct rope_defaults rope;
};

void add_embedding(struct reader *reader);
void add_attention(struct reader *reader, const struct attention_style *style);
void add_delta_net(struct reader *reader);
void add_gated_ffn(struct reader *reader);
void add_head(struct reader *reader);
