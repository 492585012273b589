#include "model/drafter.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "weights/gguf_name.h"

static const struct name mix_name = {"/mtp.fc.weight|/mtp.fc_embedding.weight|eh_proj.weight", "nextn.eh_proj.weight"};
static const struct name token_norm_name = {"/mtp.pre_fc_norm_embedding.weight|enorm.weight", "nextn.enorm.weight"};
static const struct name hidden_norm_name = {"/mtp.pre_fc_norm_hidden.weight|hnorm.weight", "nextn.hnorm.weight"};

/* In GGUF, and in GLM's folders, it is one more block. */
static void enter_drafter(struct reader *reader)
{
    enter_block(reader, reader->block_count);
    if (!reading_gguf(reader) && !find_tensor(reader, NAME("eh_proj.weight", NULL)))
        snprintf(reader->scope, sizeof reader->scope, "mtp.layers.0.");
}

static void add_input_to_streams(struct reader *reader)
{
    struct layer_spec *layer = &begin_layer(reader, LAYER_MTP_INPUT)->spec;
    struct mtp_input_spec *spec = &layer->mtp_input;
    layer->epsilon = reader->epsilon;
    spec->token_norm = take_norm(reader, token_norm_name, layer->hidden);
    spec->hidden_norm = take_stream_norm(reader, hidden_norm_name);
    struct matrix_request mix = {mix_name, layer->hidden, BITS_6, &spec->mix, 0};
    if (reading_gguf(reader))
        take_matrix(reader, mix, 2 * layer->hidden);
    else
        take_side_by_side(reader, mix, NAME("/mtp.fc_hidden.weight", NULL), layer->hidden);
}

static void add_input(struct reader *reader)
{
    int hidden = reader->description->hidden;
    leave_blocks(reader);
    struct mtp_input_spec *spec = &begin_normed_layer(reader, LAYER_MTP_INPUT, final_norm_name)->spec.mtp_input;
    enter_drafter(reader);
    spec->token_norm = take_norm(reader, token_norm_name, hidden);
    spec->hidden_norm = take_norm(reader, hidden_norm_name, hidden);
    take_matrix(reader, (struct matrix_request){mix_name, hidden, BITS_6, &spec->mix, 0}, 2 * hidden);
}

static void add_predictor(struct reader *reader, const struct family *family)
{
    struct description *description = reader->description;
    int first = description->layer_count;
    (reader->streams ? add_input_to_streams : add_input)(reader);
    family->add_block(reader);
    if (reader->streams && !reading_gguf(reader))
        snprintf(reader->scope, sizeof reader->scope, "mtp.");
    struct name norm = NAME("/mtp.norm.weight|shared_head.norm.weight", "nextn.shared_head_norm.weight");
    struct head_spec *head = &begin_normed_layer(reader, LAYER_HEAD, norm)->spec.head;
    head->first_tokens = drafted_tokens(description->vocabulary);
    head->tied = true;
    if (description->layer_count != first + 4 || description->layers[first + 1]->spec.kind != LAYER_ATTENTION)
        reader_fail(reader, "its predictor's block is not one of attention and a feed-forward part");
}

/* Such a file holds the predictor's block and copies of the model's embedding and head, which go unused. */
static void add_from_sidecar(struct reader *model, const struct family *family, const char *path)
{
    struct checkpoint *sidecar = checkpoint_open(path, model->err);
    model->failed = !sidecar;
    if (!sidecar)
        return;
    struct reader reader = *model;
    reader.checkpoint = sidecar;
    reader.taken = xcalloc(sidecar->tensors.count, sizeof(bool));
    add_predictor(&reader, family);
    free(reader.taken);
    model->failed = reader.failed;
    if (reader.failed) {
        error_prefix(model->err, "%s", path);
        checkpoint_close(sidecar);
    } else {
        model->description->drafter_checkpoint = sidecar;
    }
}

void add_drafter(struct reader *reader, const struct family *family)
{
    enter_drafter(reader);
    if (find_tensor(reader, mix_name)) {
        add_predictor(reader, family);
        return;
    }
    char *sidecar = reading_gguf(reader) ? gguf_find_sidecar(reader->checkpoint->path, GGUF_MTP) : NULL;
    if (sidecar)
        add_from_sidecar(reader, family, sidecar);
    free(sidecar);
}
