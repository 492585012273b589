#include <stdlib.h>

#include "base/alloc.h"
#include "tokenizer/definition.h"
#include "weights/gguf.h"

#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
#define WORD_LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"

/* A GGUF file only names its pre-tokenizer. These are the settings of the tokenizer.json behind each name. */
static const struct preset {
    const char *names[4];
    const char *patterns[3];
    bool nfc, ignore_merges, add_bos;
} presets[] = {
    {{"qwen35"},
     {CONTRACTIONS WORD_LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES},
     .nfc = true},
    {{"qwen2", "deepseek-r1-qwen"},
     {CONTRACTIONS WORD_LEAD "\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES},
     .nfc = true},
    {{"llama-bpe", "llama3", "llama-v3"},
     {CONTRACTIONS WORD_LEAD "\\p{L}+|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES},
     .ignore_merges = true,
     .add_bos = true},
    {{"pixtral", "tekken"},
     {WORD_LEAD UPPER "*" LOWER "+|" WORD_LEAD UPPER "+" LOWER "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES},
     .ignore_merges = true,
     .add_bos = true},
    {.names = {"smollm", "starcoder"}, .patterns = {SPLIT_DIGITS, SPLIT_GPT2}},
    {.names = {"gpt-2"}, .patterns = {SPLIT_GPT2}},
};

static const struct preset *find_preset(const struct gguf *gguf, struct error *err)
{
    struct str model, name = STR("");
    if (!gguf_get_string(gguf, "tokenizer.ggml.model", &model)) {
        error_set(err, ERROR_FAILED, "the file holds no tokenizer");
        return NULL;
    }
    if (!str_equal(model, STR("gpt2"))) {
        error_set(err, ERROR_FAILED, "the tokenizer '%.*s' is not supported: only byte-level BPE is", STR_ARGS(model));
        return NULL;
    }
    gguf_get_string(gguf, "tokenizer.ggml.pre", &name);
    for (size_t i = 0; i < COUNT_OF(presets); i++)
        for (const char *const *known = presets[i].names; *known; known++)
            if (str_equal(name, str_from(*known)))
                return &presets[i];
    error_set(err, ERROR_FAILED, "the pre-tokenizer '%.*s' (tokenizer.ggml.pre) is not supported", STR_ARGS(name));
    return NULL;
}

static enum token_kind kind_of_type(int64_t type)
{
    enum { UNKNOWN = 2, CONTROL, USER_DEFINED, UNUSED };
    return type == UNKNOWN || type == CONTROL ? TOKEN_CONTROL
           : type == USER_DEFINED             ? TOKEN_ADDED
           : type == UNUSED                   ? TOKEN_UNUSED
                                              : TOKEN_NORMAL;
}

static bool read_tokens(struct vocabulary *v, const struct gguf *gguf, struct error *err)
{
    size_t count = 0, type_count = 0;
    struct str *tokens = gguf_get_strings(gguf, "tokenizer.ggml.tokens", &count);
    int64_t *types = gguf_get_ints(gguf, "tokenizer.ggml.token_type", &type_count);
    bool ok = (count && count == type_count) ||
              failure(err, "tokenizer.ggml.tokens and token_type are missing or differ in length");
    for (size_t id = 0; ok && id < count; id++)
        ok = vocabulary_set(v, (int64_t)id, tokens[id], kind_of_type(types[id]), err);
    free(tokens);
    free(types);
    return ok;
}

static bool read_merges(struct vocabulary *v, const struct gguf *gguf, struct error *err)
{
    size_t count = 0;
    struct str *merges = gguf_get_strings(gguf, "tokenizer.ggml.merges", &count);
    bool ok = merges || failure(err, "tokenizer.ggml.merges is missing");
    for (size_t i = 0; ok && i < count; i++)
        ok = vocabulary_add_merge(v, merges[i], err);
    free(merges);
    return ok;
}

static bool read_tokenizer(struct tokenizer *tokenizer, const struct gguf *gguf, struct error *err)
{
    const struct preset *preset = find_preset(gguf, err);
    if (!preset || !read_tokens(&tokenizer->vocabulary, gguf, err))
        return false;
    vocabulary_index(&tokenizer->vocabulary);
    tokenizer->nfc = preset->nfc;
    tokenizer->ignore_merges = preset->ignore_merges;
    for (const char *const *pattern = preset->patterns; *pattern; pattern++)
        if (!splitter_add(&tokenizer->splitter, str_from(*pattern), err))
            return false;

    int64_t add_bos = preset->add_bos, bos = NO_TOKEN;
    gguf_get_int(gguf, "tokenizer.ggml.add_bos_token", &add_bos);
    gguf_get_int(gguf, "tokenizer.ggml.bos_token_id", &bos);
    if (add_bos && bos >= 0 && bos < tokenizer_size(tokenizer))
        tokenizer->leading_token = (int32_t)bos;
    return read_merges(&tokenizer->vocabulary, gguf, err);
}

bool tokenizer_read_gguf(struct tokenizer *tokenizer, const char *path, struct error *err)
{
    struct gguf *gguf = gguf_open(path, err);
    if (!gguf)
        return false;
    bool ok = read_tokenizer(tokenizer, gguf, err);
    if (!ok)
        error_prefix(err, "%s", path);
    gguf_close(gguf);
    return ok;
}
