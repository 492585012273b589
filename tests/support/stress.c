#include "support/stress.h"

#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/random.h"
#include "cache/disk_folder.h"
#include "check/answer.h"
#include "engine/sequence.h"

enum { CONTEXT = 1024, MAX_REPLY = 90, MAX_PROMPT = CONTEXT - MAX_REPLY, MAX_LIVE = 8, TOP = 2, REQUESTS_A_LIFE = 20 };

struct turn {
    int32_t tokens[CONTEXT]; /* the prompt, and once it has ended the reply */
    int length;
    struct resume_point points[3];
    struct generation_request request;
    struct answer *reply;
    bool live;
};

struct stress {
    struct model *model;
    struct random random;
    char *folder;
    struct engine *engine;
    struct turn *turns;
    int count;
    struct stress_totals *totals;
    struct error *err;
};

static int below(struct stress *s, int limit)
{
    return random_below(&s->random, limit);
}

/* Page boundaries are where the mistakes are. */
static int pick_length(struct stress *s, int least, int most)
{
    int length = least + below(s, most - least + 1);
    if (!below(s, 3))
        length = length / PAGE_TOKENS * PAGE_TOKENS + below(s, 3) - 1;
    return MIN(MAX(length, least), most);
}

/* A new conversation, a follow-up, a fork or a repeat. */
static void make_prompt(struct stress *s, struct turn *turn)
{
    int kept = 0, system_end = pick_length(s, 0, 400), length = pick_length(s, 1, 600);
    if (s->count && below(s, 6)) {
        const struct turn *parent = &s->turns[s->count - 1 - below(s, MIN(s->count, 24))];
        int kind = below(s, 5), forked = pick_length(s, 0, parent->length);
        kept = MIN(kind < 2 ? parent->length : kind < 4 ? forked : parent->request.token_count, MAX_PROMPT);
        length = kind == 4 ? kept : pick_length(s, MAX(kept, 1), MIN(kept + 150, MAX_PROMPT));
        system_end = parent->points[0].position;
        memcpy(turn->tokens, parent->tokens, kept * sizeof(int32_t));
    }
    random_fill(&s->random, turn->tokens + kept, length - kept, s->model->vocabulary);
    turn->length = length;
    turn->points[2] = (struct resume_point){MAX(length - 1 - below(s, 6), 0), RESUME_REPLY};
    turn->points[0] = (struct resume_point){MIN(system_end, turn->points[2].position), RESUME_SYSTEM};
    turn->points[1] =
        (struct resume_point){pick_length(s, turn->points[0].position, turn->points[2].position), RESUME_MESSAGE};
}

static bool submit(struct stress *s)
{
    static const struct logit_bias favourites[] = {{1, 100}, {2, 98}};
    struct turn *turn = &s->turns[s->count];
    make_prompt(s, turn);
    struct generation_request *request = &turn->request;
    *request = plain_request(turn->tokens, turn->length, 1 + below(s, below(s, 2) ? 8 : MAX_REPLY));
    request->resume_points = turn->points;
    request->resume_point_count = below(s, 5) ? COUNT_OF(turn->points) : 0;
    request->logprobs = true;
    request->top_logprobs = TOP;
    if (below(s, 2))
        request->sampling = (struct sampling){.temperature = 1, .top_p = 0.95f, .seed = random_next(&s->random)};
    if (!below(s, 3))
        request->penalties = (struct penalties){.presence = 0.5f, .frequency = 0.2f, .repetition = 1.2f};
    if (below(s, 2)) { /* a reply of few different tokens, which lookup can sometimes guess */
        request->biases = favourites;
        request->bias_count = COUNT_OF(favourites);
    }
    turn->reply = answer_start(s->engine, *request, below(s, 4) ? 0 : 1 + below(s, 8), s->err);
    turn->live = turn->reply != NULL;
    s->count += turn->live;
    return turn->live;
}

static bool finish(struct stress *s, struct turn *turn)
{
    struct answer *reply = turn->reply;
    if (reply->hold_at) {
        engine_hold(s->engine, reply->id, false);
        answer_await_tokens(reply, reply->hold_at);
    }
    engine_hold(s->engine, reply->id, false);
    if (!answer_await(reply, s->err))
        return false;
    turn->live = false;
    for (int i = 0; i < reply->count; i++)
        turn->tokens[turn->length++] = reply->tokens[i].chosen.token;
    if (!below(s, 4))
        engine_prefill_idle(s->engine, turn->tokens, turn->length, NULL, 0);
    return true;
}

static struct turn *pick_live(struct stress *s, int *live)
{
    struct turn *picked = NULL;
    *live = 0;
    for (int i = 0; i < s->count; i++)
        if (s->turns[i].live && !below(s, ++*live))
            picked = &s->turns[i];
    return picked;
}

static bool act(struct stress *s)
{
    int live, action = below(s, 10);
    struct turn *turn = pick_live(s, &live);
    if (!turn || (action < 5 && live < MAX_LIVE))
        return submit(s);
    if (action == 5)
        engine_cancel(s->engine, turn->reply->id);
    else if (action == 6)
        engine_hold(s->engine, turn->reply->id, below(s, 2));
    else
        return finish(s, turn);
    return true;
}

static bool within_budgets(struct stress *s)
{
    struct cache_usage usage = engine_stats(s->engine).cache;
    s->totals->host_bytes_peak = MAX(s->totals->host_bytes_peak, (long)usage.bytes[TIER_HOST]);
    for (int tier = TIER_DEVICE; tier <= TIER_HOST; tier++)
        if (usage.bytes[tier] > usage.budget[tier])
            return failure(s->err, "tier %d holds %zu bytes of %zu", tier, usage.bytes[tier], usage.budget[tier]);
    return true;
}

static bool drain(struct stress *s)
{
    int live;
    for (struct turn *turn; (turn = pick_live(s, &live));)
        if (!finish(s, turn))
            return false;
    engine_await_rest(s->engine);
    int pages = engine_stats(s->engine).cache.pages_in_use;
    return !pages || failure(s->err, "%d pages have leaked", pages);
}

static int estimate_tree(struct drafter *drafter, struct sequence *sequence, float chances[MAX_DRAFTS])
{
    (void)drafter;
    int count = lookup_drafter()->estimate(lookup_drafter(), sequence, chances);
    for (int i = 0; i < count; i++)
        chances[i] = 0.95f;
    return count;
}

/* Lookup's tokens, of which every third is only a runner-up. */
static bool draft_tree(struct drafter *drafter, struct sequence *const *sequences, int count, struct error *err)
{
    (void)drafter;
    bool drafted = lookup_drafter()->draft(lookup_drafter(), sequences, count, err);
    for (int s = 0; s < count; s++) {
        struct draft *draft = &sequences[s]->draft;
        for (int i = sequences[s]->length % 3; i < draft->count; i += 3) {
            draft->runners_up[i][0] = draft->tokens[i];
            draft->tokens[i] = !draft->tokens[i];
        }
    }
    return drafted;
}

static struct engine_options pick_options(struct stress *s)
{
    const size_t *bytes = s->model->backend->slot_bytes;
    size_t conversation = MAX(CONTEXT / PAGE_TOKENS * bytes[SLOT_PAGE], 2 * bytes[SLOT_STATE]);
    struct engine_options options = {.context = CONTEXT, .cache_dir = s->folder, .check_invariants = true};
    options.parallel = 1 + below(s, 6);
    options.cache_memory = conversation * (1 + below(s, 8));
    options.cache_disk = conversation * (below(s, 4) ? 16 : below(s, 4));
    options.max_pages = CONTEXT / PAGE_TOKENS + 1 + below(s, 24);
    options.max_checkpoints = 1 + below(s, 8);
    options.drafts.depth = below(s, 3) ? 1 + below(s, MAX_DRAFTS) : 0;
    static struct drafter trees = {.estimate = estimate_tree, .draft = draft_tree, .ranks = true};
    if (s->model->backend->can.leaves && below(s, 2)) {
        options.drafts.other = &trees;
        options.drafts.leaves = options.drafts.depth ? 1 + below(s, MAX_STEP_LEAVES) : 0;
    }
    return options;
}

/* One engine from its start to its stop, which may come with requests under way. */
static bool live_once(struct stress *s, int until)
{
    struct engine_options options = pick_options(s);
    s->engine = engine_start(s->model, &options, s->err);
    if (!s->engine)
        return false;
    bool ok = true;
    while (ok && s->count < until)
        ok = act(s) && within_budgets(s);
    if (ok && below(s, 3))
        ok = drain(s);
    struct engine_stats stats = engine_stats(s->engine);
    engine_stop(s->engine);
    for (int i = 0; i < s->count; i++)
        s->turns[i].live = false;
    s->totals->restarts++;
    s->totals->preemptions += (long)stats.preemptions;
    s->totals->cached_tokens += (long)stats.cached_tokens;
    s->totals->drafted_tokens += (long)stats.drafted_tokens;
    s->totals->accepted_tokens += (long)stats.accepted_tokens;
    s->totals->idle_tokens += (long)stats.idle_tokens;
    s->totals->disk_bytes_read += (long)stats.cache.disk_bytes_read;
    struct folder_usage disk = folder_usage(s->folder);
    if (ok && options.cache_disk && disk.bytes[SLOT_PAGE] + disk.bytes[SLOT_STATE] > options.cache_disk)
        return failure(s->err, "the disk tier is over its budget");
    return ok;
}

static bool damage(struct stress *s, const char *path)
{
    int fd = open(path, O_RDWR);
    if (fd < 0)
        return false;
    off_t offset = below(s, (int)MIN(MAX(lseek(fd, 0, SEEK_END), 1), 1 << 30));
    char byte = 0;
    bool damaged = below(s, 2) ? ftruncate(fd, offset) == 0
                               : pread(fd, &byte, 1, offset) == 1 && pwrite(fd, &(char){(char)~byte}, 1, offset) == 1;
    close(fd);
    return damaged;
}

static void damage_some_files(struct stress *s)
{
    char *pattern = xformat("%s/*/*.roton", s->folder);
    glob_t files;
    if (glob(pattern, 0, NULL, &files) == 0)
        for (int i = 0; i < 2; i++)
            s->totals->damaged_files += damage(s, files.gl_pathv[below(s, (int)files.gl_pathc)]);
    globfree(&files);
    free(pattern);
}

static bool compare(struct stress *s, int index)
{
    const struct turn *turn = &s->turns[index];
    const struct answer *got = turn->reply;
    bool cancelled = got->report.end == GENERATION_CANCELLED;
    s->totals->requests++;
    s->totals->cancelled += cancelled;
    s->totals->compared_tokens += got->count;
    if (!cancelled && got->count != turn->request.max_tokens)
        return failure(s->err, "request %d got %d tokens of %d", index, got->count, turn->request.max_tokens);
    struct generation_request request = turn->request;
    request.max_tokens = got->count;
    struct answer *alone = answer_start(s->engine, request, 0, s->err);
    bool same = alone && answer_await(alone, s->err);
    for (int i = 0; same && i < got->count; i++)
        if (memcmp((const char *)&got->tokens[i], (const char *)&alone->tokens[i],
                   (1 + TOP) * sizeof(struct token_logprob)) != 0)
            same = failure(s->err, "request %d differs at token %d of its reply", index, i);
    if (alone)
        answer_free(alone);
    return same;
}

static bool compare_all(struct stress *s)
{
    s->engine = engine_start(
        s->model, &(struct engine_options){.context = CONTEXT, .parallel = 1, .drafts.method = DRAFT_OFF}, s->err);
    if (!s->engine)
        return false;
    bool same = true;
    for (int i = 0; same && i < s->count; i++)
        same = compare(s, i);
    engine_stop(s->engine);
    return same;
}

bool stress_run(struct model *model, uint64_t seed, int requests, struct stress_totals *totals, struct error *err)
{
    struct stress s = {.model = model, .random = {seed}, .totals = totals, .err = err};
    s.folder = folder_make_temporary(err);
    if (!s.folder)
        return false;
    s.turns = xcalloc(requests, sizeof *s.turns);
    bool ok = true;
    while (ok && s.count < requests) {
        int life = 1 + below(&s, 2 * REQUESTS_A_LIFE);
        ok = live_once(&s, MIN(s.count + life, requests));
        damage_some_files(&s);
    }
    ok = ok && compare_all(&s);
    for (int i = 0; i < s.count; i++)
        answer_free(s.turns[i].reply);
    free(s.turns);
    folder_delete(s.folder);
    free(s.folder);
    if (!ok)
        error_prefix(err, "seed %llu", (unsigned long long)seed);
    return ok;
}
