#include "weights/gguf_name.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/file.h"

#define SPLIT_ENDING "-00001-of-00000.gguf"
#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"

static const char *const type_words[] = {"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP", NULL};
static const char *const drafter_words[] = {"dflash", "dflash[0-9]", "dspark", "dspark[0-9]",
                                            "eagle3", "eagle3[0-9]", NULL};

static bool matches(const char *pattern, const char *text)
{
    return !fnmatch(pattern, text, FNM_CASEFOLD);
}

static bool matches_one_of(const char *before, const char *const *words, const char *after, const char *text)
{
    for (; *words; words++) {
        char pattern[32];
        snprintf(pattern, sizeof pattern, "%s%s%s", before, *words, after);
        if (matches(pattern, text))
            return true;
    }
    return false;
}

static bool same_text(struct str a, struct str b)
{
    return a.length == b.length && !strncasecmp(a.data, b.data, a.length);
}

/* Models have these words in their names too: Qwen3.6-27B-MTP-Q4_K_M.gguf, or llama-Q4_K_M-imatrix.gguf. */
static enum gguf_role role_of(const char *name, bool split)
{
    if (!matches("[!.]*.gguf", name) || (split && !matches("*-00001-of-?????.gguf", name)))
        return GGUF_NONE;
    bool quantised = matches_one_of("*[-._]", type_words, "[0-9]*", name);
    if (matches("*mmproj*", name))
        return GGUF_PROJECTOR;
    if (matches("imatrix*", name) || (matches("*imatrix*", name) && !quantised))
        return GGUF_OTHER_SIDECAR;
    if (matches("mtp-*", name))
        return GGUF_MTP;
    bool drafts =
        matches_one_of("", drafter_words, "[-._]*", name) || matches_one_of("*[-._]", drafter_words, "[-._]*", name);
    return drafts ? GGUF_DRAFTER : GGUF_MODEL;
}

struct gguf_name gguf_name_parse(const char *path)
{
    const char *name = file_name_in(path);
    bool split = matches("*-" DIGITS "-of-" DIGITS ".gguf", name);
    struct gguf_name parsed = {role_of(name, split), {path, (size_t)(name - path)}, STR(""), STR(""), 0};
    if (parsed.role == GGUF_NONE)
        return parsed;
    if (parsed.role == GGUF_MTP && (!split || strlen(name) >= strlen("mtp-" SPLIT_ENDING)))
        name += strlen("mtp-");
    size_t end = strlen(name) - strlen(split ? SPLIT_ENDING : ".gguf"), start = end;
    while (start > 0 && name[start - 1] != '-' && name[start - 1] != '.')
        start--;
    if (start >= 4 && !strncasecmp(name + start - 4, "-UD-", 4)) /* Unsloth's mixes of types */
        start -= 3;
    parsed.tag = (struct str){name + start, end - start};
    bool quantised = matches_one_of(matches("UD-*", name + start) ? "UD-" : "", type_words, "[0-9]*", name + start);
    parsed.stem = (struct str){name, quantised ? start - (start > 0) : end};
    parsed.parts = split ? (int)strtol(name + end + strlen("-00001-of-"), NULL, 10) : 0;
    return parsed;
}

bool gguf_names_share_stem(const struct gguf_name *a, const struct gguf_name *b)
{
    return same_text(a->stem, b->stem);
}

char *gguf_part_path(const char *first, int part)
{
    int before = (int)(strlen(first) - strlen(SPLIT_ENDING));
    return xformat("%.*s-%05d%s", before, first, part, first + before + strlen("-00001"));
}

static bool is_only_model_in_folder(const struct gguf_name *model, char *const *paths, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct gguf_name other = gguf_name_parse(paths[i]);
        if (other.role == GGUF_MODEL && str_equal(other.folder, model->folder) && !gguf_names_share_stem(&other, model))
            return false;
    }
    return true;
}

/* Publishers put "mmproj" before the model's name, or after it. */
static bool names_model(const char *path, const struct gguf_name *sidecar, const struct gguf_name *model)
{
    if (sidecar->role != GGUF_PROJECTOR)
        return gguf_names_share_stem(sidecar, model);
    char *stem = xformat("%.*s", STR_ARGS(model->stem));
    bool found = *stem && strcasestr(path + sidecar->folder.length, stem);
    free(stem);
    return found;
}

/* A split model may lie in a folder that is named after its tag, below a projector that all tags share. */
static bool lies_beside(const struct gguf_name *sidecar, const struct gguf_name *model)
{
    struct str below = str_slice(model->folder, sidecar->folder.length, model->folder.length);
    return !below.length ||
           (sidecar->role == GGUF_PROJECTOR && same_text(str_slice(below, 0, below.length - 1), model->tag));
}

/* From 1 to 4. Drafts never change a reply, so a small predictor is best, unless one has the model's own tag. A
 * projector's precision shows in replies. */
static int fit_of(const struct gguf_name *sidecar, const struct gguf_name *model)
{
    const char *tag = sidecar->tag.data;
    if (sidecar->role == GGUF_PROJECTOR)
        return matches("BF16*", tag) ? 4 : matches("F16*", tag) ? 3 : matches("F32*", tag) ? 2 : 1;
    return same_text(sidecar->tag, model->tag) ? 4 : matches("Q4*", tag) ? 3 : matches("Q*", tag) ? 2 : 1;
}

/* It bears the model's name, in the model's folder or one above; or it lies beside the folder's only model. */
long gguf_pick_sidecar(const char *model_path, enum gguf_role role, char *const *paths, size_t count)
{
    struct gguf_name model = gguf_name_parse(model_path);
    bool alone = is_only_model_in_folder(&model, paths, count);
    long best = -1;
    int best_score = 0;
    for (size_t i = 0; model.role == GGUF_MODEL && i < count; i++) {
        struct gguf_name sidecar = gguf_name_parse(paths[i]);
        if (sidecar.role != role || !str_starts_with(model.folder, sidecar.folder))
            continue;
        bool named = names_model(paths[i], &sidecar, &model);
        int score = (named ? 4 : 0) + fit_of(&sidecar, &model);
        if ((named || (alone && lies_beside(&sidecar, &model))) && score > best_score) {
            best = (long)i;
            best_score = score;
        }
    }
    return best;
}

struct path_list {
    char **paths;
    size_t count, capacity;
};

static void add_files(struct path_list *list, struct str folder)
{
    char *path = xformat("%.*s.", STR_ARGS(folder));
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        list->paths = xgrow(list->paths, &list->capacity, list->count + 1, sizeof *list->paths);
        list->paths[list->count++] = xformat("%.*s%s", STR_ARGS(folder), entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    free(path);
}

char *gguf_find_sidecar(const char *model, enum gguf_role role)
{
    struct path_list list = {0};
    struct str folder = gguf_name_parse(model).folder;
    add_files(&list, folder);
    if (folder.length) { /* publishers give each split model a folder of its own */
        const char *slash = str_last_byte(str_slice(folder, 0, folder.length - 1), '/');
        add_files(&list, str_slice(folder, 0, slash ? (size_t)(slash + 1 - folder.data) : 0));
    }
    long picked = gguf_pick_sidecar(model, role, list.paths, list.count);
    char *path = picked >= 0 ? xstrdup(list.paths[picked]) : NULL;
    for (size_t i = 0; i < list.count; i++)
        free(list.paths[i]);
    free(list.paths);
    return path;
}
