#include "cli/load_progress.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/os.h"
#include "hub/progress.h"
#include "weights/stored_matrix.h"

enum { QUIET_SECONDS = 1 };

struct watcher {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stopped;
};

/* Waits a moment. False once the load has ended. */
static bool tick(struct watcher *watcher)
{
    pthread_mutex_lock(&watcher->lock);
    if (!watcher->stopped)
        os_wait_until(&watcher->changed, &watcher->lock, clock_seconds() + 0.1);
    bool running = !watcher->stopped;
    pthread_mutex_unlock(&watcher->lock);
    return running;
}

static void *watch(void *watcher)
{
    struct weights_read read = {0};
    /* No matrix is known while the model downloads, which has a bar of its own. */
    for (double since = clock_seconds(); !read.done || clock_seconds() < since + QUIET_SECONDS;) {
        if (!tick(watcher))
            return NULL;
        read = stored_matrix_progress();
        since = read.total ? since : clock_seconds();
    }
    struct progress progress = progress_start("Loading", "the weights", read.done, read.total);
    bool running = true;
    for (; running && read.done < read.total; running = tick(watcher)) {
        read = stored_matrix_progress();
        progress_update(&progress, read.done);
    }
    progress_finish(&progress);
    if (running)
        log_info("Starting the engine");
    return NULL;
}

struct service *load_with_progress(const char *model, const struct loader_options *options, struct error *err)
{
    struct watcher watcher = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, false};
    pthread_t thread;
    bool watching = os_start_thread(&thread, watch, &watcher) == 0;
    struct service *service = loader_open(model, options, err);
    pthread_mutex_lock(&watcher.lock);
    watcher.stopped = true;
    pthread_cond_signal(&watcher.changed);
    pthread_mutex_unlock(&watcher.lock);
    if (watching)
        pthread_join(thread, NULL);
    return service;
}
