#include "chat/model_text.h"

#include <math.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/json.h"
#include "weights/gguf.h"

/* Control tokens that end a turn wherever they exist. A model's files often list only some of its own. */
static const char *const usual_ends[] = {"<|im_end|>", "<|endoftext|>",   "<|eot_id|>",
                                         "<|eom_id|>", "<|end_of_text|>", "</s>"};

enum setting { TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, SETTING_COUNT };

static const struct setting_source {
    const char *json_key, *gguf_key;
    double neutral, unstated; /* when the files give other settings, and when they give none */
    double min, max;
} setting_sources[SETTING_COUNT] = {
    [TEMPERATURE] = {"temperature", "general.sampling.temp", 1, 0.7, 0, 100},
    [TOP_K] = {"top_k", "general.sampling.top_k", 0, 40, 0, INT32_MAX},
    [TOP_P] = {"top_p", "general.sampling.top_p", 1, 0.95, 1e-9, 1},
    [MIN_P] = {"min_p", "general.sampling.min_p", 0, 0, 0, 1},
    [REPETITION] = {"repetition_penalty", "general.sampling.penalty_repeat", 1, 1, 1e-3, 100},
    [PRESENCE] = {"presence_penalty", "general.sampling.penalty_present", 0, 0, -2, 2},
};

/* NaN, like any value out of range, is a setting that the files do not give. */
static void set_sampling(struct model_text *text, double values[SETTING_COUNT])
{
    bool given[SETTING_COUNT], any = false;
    for (int i = 0; i < SETTING_COUNT; i++)
        any |= given[i] = values[i] >= setting_sources[i].min && values[i] <= setting_sources[i].max;
    for (int i = 0; i < SETTING_COUNT; i++)
        if (!given[i])
            values[i] = any ? setting_sources[i].neutral : setting_sources[i].unstated;
    text->sampling = (struct sampling){values[TEMPERATURE], (int)values[TOP_K], values[TOP_P], values[MIN_P], 0};
    text->penalties = (struct penalties){.presence = values[PRESENCE], .repetition = values[REPETITION]};
}

static int32_t checked_token(const struct model_text *text, int64_t id)
{
    return id >= 0 && id < tokenizer_size(text->tokenizer) ? (int32_t)id : NO_TOKEN;
}

static void add_end(struct model_text *text, int64_t id)
{
    int32_t token = checked_token(text, id);
    if (token != NO_TOKEN && !model_text_is_end(text, token) && text->end_token_count < MAX_END_TOKENS)
        text->end_tokens[text->end_token_count++] = token;
}

static int32_t gguf_token(const struct model_text *text, const struct gguf *gguf, const char *key)
{
    int64_t id = NO_TOKEN;
    gguf_get_int(gguf, key, &id);
    return checked_token(text, id);
}

static bool read_gguf(struct model_text *text, const char *path, struct error *err)
{
    struct gguf *gguf = gguf_open(path, err);
    if (!gguf)
        return false;
    struct str source;
    if (gguf_get_string(gguf, "tokenizer.chat_template", &source))
        buffer_append_str(&text->chat_template, source);

    text->bos = gguf_token(text, gguf, "tokenizer.ggml.bos_token_id");
    text->eos = gguf_token(text, gguf, "tokenizer.ggml.eos_token_id");
    add_end(text, text->eos);
    add_end(text, gguf_token(text, gguf, "tokenizer.ggml.eot_token_id"));
    add_end(text, gguf_token(text, gguf, "tokenizer.ggml.eom_token_id"));
    size_t count = 0;
    int64_t *ends = gguf_get_ints(gguf, "tokenizer.ggml.eos_token_ids", &count);
    for (size_t i = 0; i < count; i++)
        add_end(text, ends[i]);
    free(ends);

    double values[SETTING_COUNT];
    for (int i = 0; i < SETTING_COUNT; i++)
        if (!gguf_get_float(gguf, setting_sources[i].gguf_key, &values[i]))
            values[i] = NAN;
    set_sampling(text, values);
    gguf_close(gguf);
    return true;
}

/* An absent file leaves `value` NULL. */
static bool read_optional(const char *folder, const char *name, struct json_object **value, struct error *err)
{
    char *path = xformat("%s/%s", folder, name);
    bool ok = !file_exists(path) || (*value = json_read_file(path, err));
    free(path);
    return ok;
}

/* Either a spelling, or an object whose `content` is one. */
static int32_t named_token(const struct model_text *text, struct json_object *value)
{
    struct json_object *content = json_get(value, "content");
    return tokenizer_find_added(text->tokenizer, json_str(content ? content : value));
}

/* One id, or a list of them. */
static void add_json_ends(struct model_text *text, struct json_object *value)
{
    if (json_object_is_type(value, json_type_int))
        add_end(text, json_object_get_int64(value));
    for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_object_array_length(value); i++)
        add_json_ends(text, json_object_array_get_idx(value, i));
}

/* One template, or a list of named ones. */
static struct str default_template(struct json_object *value)
{
    for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_object_array_length(value); i++) {
        struct json_object *entry = json_object_array_get_idx(value, i);
        if (str_equal(json_str(json_get(entry, "name")), STR("default")))
            return json_str(json_get(entry, "template"));
    }
    return json_str(value);
}

static bool read_template(struct model_text *text, const char *folder, struct json_object *tokenizer_config,
                          struct error *err)
{
    char *path = xformat("%s/chat_template.jinja", folder);
    bool ok = true;
    if (file_exists(path))
        ok = file_read_text(path, &text->chat_template, err);
    else
        buffer_append_str(&text->chat_template, default_template(json_get(tokenizer_config, "chat_template")));
    free(path);
    return ok;
}

static void read_json_sampling(struct model_text *text, struct json_object *generation)
{
    double values[SETTING_COUNT];
    for (int i = 0; i < SETTING_COUNT; i++) {
        struct json_object *value = json_get(generation, setting_sources[i].json_key);
        bool number = json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int);
        values[i] = number ? json_object_get_double(value) : NAN;
    }
    struct json_object *sample = json_get(generation, "do_sample");
    if (sample && !json_object_get_boolean(sample))
        values[TEMPERATURE] = 0;
    set_sampling(text, values);
}

static bool read_folder(struct model_text *text, const char *folder, struct error *err)
{
    struct json_object *tokenizer_config = NULL, *generation = NULL, *config = NULL;
    bool ok = read_optional(folder, "tokenizer_config.json", &tokenizer_config, err) &&
              read_optional(folder, "generation_config.json", &generation, err) &&
              read_optional(folder, "config.json", &config, err) && read_template(text, folder, tokenizer_config, err);
    text->bos = named_token(text, json_get(tokenizer_config, "bos_token"));
    text->eos = named_token(text, json_get(tokenizer_config, "eos_token"));
    add_end(text, text->eos);
    add_json_ends(text, json_get(generation, "eos_token_id"));
    add_json_ends(text, json_get(config, "eos_token_id"));
    add_json_ends(text, json_get(json_get(config, "text_config"), "eos_token_id"));
    read_json_sampling(text, generation);
    json_object_put(tokenizer_config);
    json_object_put(generation);
    json_object_put(config);
    return ok;
}

struct model_text *model_text_open(const char *path, struct error *err)
{
    struct model_text *text = xcalloc(1, sizeof *text);
    text->tokenizer = tokenizer_open(path, err);
    if (!text->tokenizer || !(file_is_directory(path) ? read_folder(text, path, err) : read_gguf(text, path, err))) {
        model_text_close(text);
        return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(usual_ends); i++) {
        int32_t token = tokenizer_find_added(text->tokenizer, str_from(usual_ends[i]));
        if (tokenizer_is_control(text->tokenizer, token))
            add_end(text, token);
    }
    return text;
}

void model_text_close(struct model_text *text)
{
    if (!text)
        return;
    tokenizer_close(text->tokenizer);
    buffer_free(&text->chat_template);
    free(text);
}

bool model_text_is_end(const struct model_text *text, int32_t token)
{
    for (int i = 0; i < text->end_token_count; i++)
        if (text->end_tokens[i] == token)
            return true;
    return false;
}

bool model_text_encode_raw(const struct model_text *text, struct str prompt, struct token_list *out, struct error *err)
{
    int32_t leading = tokenizer_leading_token(text->tokenizer);
    if (leading != NO_TOKEN && !str_starts_with(prompt, tokenizer_bytes(text->tokenizer, leading)))
        token_list_append(out, leading);
    return tokenizer_encode(text->tokenizer, prompt, out, err);
}
