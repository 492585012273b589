#include "vision/encodings.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/alloc.h"
#include "base/os.h"

struct encoding {
    struct hash key;
    struct image_layout layout;
    int holders; /* the worker is one while it is at it */
    bool wanted; /* to be encoded */
    _Atomic enum encoding_stage stage;
    /* Each until the next stage. */
    struct image *image;
    struct picture *views;
    float *embeddings;
    struct error error;
    TAILQ_ENTRY(encoding) link;
};

struct encodings {
    struct vision *vision;
    size_t budget;
    void (*wake)(void *context);
    void *context;
    pthread_t thread;
    atomic_ullong decoded, encoded;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    TAILQ_HEAD(, encoding) all; /* the one first held, or last used, longest ago comes first */
    size_t unheld_bytes;
    bool stopping;
};

static size_t view_floats(const struct encodings *store, const struct encoding *e)
{
    return (size_t)e->layout.columns * (size_t)e->layout.rows * (size_t)store->vision->tower->embedding_width;
}

static size_t bytes_of(const struct encodings *store, const struct encoding *e)
{
    return (size_t)e->layout.views * view_floats(store, e) * sizeof(float);
}

static void free_views(struct encoding *e)
{
    for (int i = 0; e->views && i < e->layout.views; i++)
        free(e->views[i].rgb);
    free(e->views);
    e->views = NULL;
}

static void discard(struct encodings *store, struct encoding *e)
{
    TAILQ_REMOVE(&store->all, e, link);
    image_unref(e->image);
    free_views(e);
    free(e->embeddings);
    free(e);
}

static void trim(struct encodings *store, size_t budget)
{
    for (struct encoding *e, *next = TAILQ_FIRST(&store->all); (e = next) && store->unheld_bytes > budget;) {
        next = TAILQ_NEXT(e, link);
        if (!e->holders) {
            store->unheld_bytes -= bytes_of(store, e);
            discard(store, e);
        }
    }
}

static void release_locked(struct encodings *store, struct encoding *e)
{
    if (--e->holders)
        return;
    if (e->stage != ENCODING_DONE) {
        discard(store, e);
        return;
    }
    TAILQ_REMOVE(&store->all, e, link);
    TAILQ_INSERT_TAIL(&store->all, e, link);
    store->unheld_bytes += bytes_of(store, e);
    trim(store, store->budget);
}

static enum encoding_stage decode(struct encodings *store, struct encoding *e)
{
    struct picture picture;
    if (!image_decode(e->image, &picture, &e->error))
        return ENCODING_FAILED;
    e->views = xcalloc((size_t)e->layout.views, sizeof *e->views);
    store->vision->tower->family->cut(store->vision->tower, &picture, e->views);
    free(picture.rgb);
    image_unref(e->image);
    e->image = NULL;
    store->decoded++;
    return ENCODING_DECODED;
}

static enum encoding_stage encode(struct encodings *store, struct encoding *e)
{
    e->embeddings = xcalloc(bytes_of(store, e), 1);
    for (int i = 0; i < e->layout.views; i++) {
        if (!vision_encode(store->vision, &e->views[i], e->embeddings + (size_t)i * view_floats(store, e), &e->error)) {
            error_prefix(&e->error, "could not be encoded");
            return ENCODING_FAILED;
        }
    }
    free_views(e);
    store->encoded++;
    return ENCODING_DONE;
}

static struct encoding *next_work(const struct encodings *store)
{
    struct encoding *e, *to_encode = NULL;
    TAILQ_FOREACH (e, &store->all, link) {
        if (e->stage == ENCODING_NEW)
            return e;
        if (!to_encode && e->stage == ENCODING_DECODED && e->wanted)
            to_encode = e;
    }
    return to_encode;
}

/* An image whose client has left is still finished and kept, since clients that time out send it again. */
static void *work(void *argument)
{
    struct encodings *store = argument;
    pthread_mutex_lock(&store->mutex);
    while (!store->stopping) {
        struct encoding *e = next_work(store);
        if (!e) {
            pthread_cond_wait(&store->changed, &store->mutex);
            continue;
        }
        e->holders++;
        pthread_mutex_unlock(&store->mutex);
        e->stage = e->stage == ENCODING_NEW ? decode(store, e) : encode(store, e);
        store->wake(store->context);
        pthread_mutex_lock(&store->mutex);
        release_locked(store, e);
    }
    pthread_mutex_unlock(&store->mutex);
    return NULL;
}

static void free_store(struct encodings *store)
{
    trim(store, 0);
    pthread_mutex_destroy(&store->mutex);
    pthread_cond_destroy(&store->changed);
    free(store);
}

struct encodings *encodings_new(struct vision *vision, size_t budget, void (*wake)(void *context), void *context,
                                struct error *err)
{
    struct encodings *store = xcalloc(1, sizeof *store);
    store->vision = vision, store->budget = budget;
    store->wake = wake, store->context = context;
    pthread_mutex_init(&store->mutex, NULL);
    pthread_cond_init(&store->changed, NULL);
    TAILQ_INIT(&store->all);
    int code = os_start_thread(&store->thread, work, store);
    if (!code)
        return store;
    error_set(err, ERROR_FAILED, "cannot start the thread that encodes images: %s", strerror(code));
    free_store(store);
    return NULL;
}

void encodings_free(struct encodings *store)
{
    if (!store)
        return;
    pthread_mutex_lock(&store->mutex);
    store->stopping = true;
    store->vision->backend->abandoned = true;
    pthread_cond_signal(&store->changed);
    pthread_mutex_unlock(&store->mutex);
    pthread_join(store->thread, NULL);
    store->vision->backend->abandoned = false;
    free_store(store);
}

struct encoding_counts encodings_counts(const struct encodings *store)
{
    return (struct encoding_counts){store->decoded, store->encoded};
}

struct encoding *encodings_hold(struct encodings *store, struct image *image, struct hash key)
{
    pthread_mutex_lock(&store->mutex);
    struct encoding *e = TAILQ_FIRST(&store->all);
    while (e && !hash_equal(e->key, key))
        e = TAILQ_NEXT(e, link);
    if (!e) {
        e = xcalloc(1, sizeof *e);
        e->key = key, e->layout = vision_layout(store->vision, image), e->image = image_ref(image);
        TAILQ_INSERT_TAIL(&store->all, e, link);
        pthread_cond_signal(&store->changed);
    } else if (!e->holders) {
        store->unheld_bytes -= bytes_of(store, e);
    }
    e->holders++;
    pthread_mutex_unlock(&store->mutex);
    return e;
}

void encodings_finish(struct encodings *store, struct encoding *encoding)
{
    pthread_mutex_lock(&store->mutex);
    encoding->wanted = true;
    pthread_cond_signal(&store->changed);
    pthread_mutex_unlock(&store->mutex);
}

void encodings_release(struct encodings *store, struct encoding *encoding)
{
    pthread_mutex_lock(&store->mutex);
    release_locked(store, encoding);
    pthread_mutex_unlock(&store->mutex);
}

enum encoding_stage encoding_stage(const struct encoding *encoding)
{
    return encoding->stage;
}

const float *encoding_embeddings(const struct encoding *encoding)
{
    return encoding->embeddings;
}

const struct error *encoding_error(const struct encoding *encoding)
{
    return &encoding->error;
}
