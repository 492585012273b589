#include "fuzz/fuzz.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "base/alloc.h"
#include "base/random.h"
#include "model/description.h"
#include "support/text_driver.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz((struct str){(const char *)data, size});
    return 0;
}

struct device *cpu_open(const struct backend_options *options, struct error *err)
{
    (void)options;
    error_set(err, ERROR_FAILED, "fuzz targets have no back end");
    return NULL;
}

struct tenant *cpu_tenant(struct device *device)
{
    (void)device;
    return NULL;
}

bool cpu_has_quick_grids(void)
{
    return false;
}

int cpu_kernel_names(const char **names, int capacity)
{
    (void)names;
    (void)capacity;
    return 0;
}

struct str fuzz_take_part(struct str *input)
{
    size_t end = str_find(*input, STR("\0"));
    struct str part = str_slice(*input, 0, MIN(end, input->length));
    *input = str_slice(*input, MIN(part.length + 1, input->length), input->length);
    return part;
}

void fuzz_write(const char *path, struct str bytes)
{
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes.data, 1, bytes.length, file) != bytes.length || fclose(file))
        abort();
}

const struct model_text *fuzz_text(void)
{
    static struct model_text *text;
    struct error err;
    if (!text)
        text = model_text_open("model", &err);
    assert(text);
    return text;
}

const struct token_index *fuzz_token_index(void)
{
    static struct token_index *index;
    if (!index)
        index = reply_token_index(fuzz_text(), numbered_dialect(0), tokenizer_size(fuzz_text()->tokenizer));
    return index;
}

const struct conversation *fuzz_conversation(void)
{
    static struct conversation conversation;
    if (!conversation.message_count) {
        struct error err;
        struct json_object *source = json_read_file("model/conversation.json", &err);
        assert(source);
        conversation_from_json(&conversation, source);
        json_object_put(source);
    }
    return &conversation;
}

void fuzz_read_weights(const char *path)
{
    struct error err;
    struct description *description = description_read(path, &(struct model_options){.mtp = true}, &err);
    if (!description)
        return;
    for (int i = 0; i < description->layer_count; i++) {
        for (int j = 0; j < description->layers[i]->matrix_count; j++) {
            const struct matrix_source *source = description->layers[i]->matrices[j].source;
            struct matrix_row row = matrix_row_new(source->columns);
            source->read_row(source, 0, &row);
            source->read_row(source, source->rows - 1, &row);
            matrix_row_free(&row);
        }
    }
    description_free(description);
}

void fuzz_render(const struct model_text *text)
{
    struct error err;
    struct prompt_renderer *renderer = prompt_renderer_new(text, &err);
    struct prompt prompt;
    if (renderer && prompt_render(renderer, fuzz_conversation(), &prompt, &err)) {
        for (int i = 0; i < prompt.resume_point_count; i++)
            assert(prompt.resume_points[i].position > (i ? prompt.resume_points[i - 1].position : 0) &&
                   (size_t)prompt.resume_points[i].position < prompt.tokens.count);
        prompt_free(&prompt);
        prompt_render_finished(renderer, fuzz_conversation(), &prompt, &err);
        prompt_free(&prompt);
    }
    prompt_renderer_free(renderer);
}

void fuzz_read_text(const char *path, struct str sample)
{
    struct error err;
    struct model_text *text = model_text_open(path, &err);
    if (!text)
        return;
    struct token_list tokens = {0};
    model_text_encode_raw(text, sample, &tokens, &err);
    for (size_t i = 0; i < tokens.count; i++)
        assert(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(text->tokenizer));
    free(tokens.ids);
    fuzz_render(text);
    token_index_free(reply_token_index(text, numbered_dialect(0), MIN(tokenizer_size(text->tokenizer), 1000)));
    model_text_close(text);
}

void fuzz_follow(struct constraint *constraint, uint64_t seed)
{
    struct random random = {seed};
    int size = tokenizer_size(fuzz_text()->tokenizer);
    for (int count = 0; constraint && count < 64; count++) {
        const uint32_t *mask = constraint_allowed(constraint);
        int32_t token = random_below(&random, size);
        for (int tried = 0; mask && !(mask[token / 32] >> token % 32 & 1); token = (token + 1) % size) {
            tried++;
            assert(tried < size);
        }
        if (model_text_is_end(fuzz_text(), token))
            break;
        constraint_accept(constraint, token);
    }
    constraint_free(constraint);
}
