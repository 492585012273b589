#include "server/exchange.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/keyvalq_struct.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/os.h"
#include "server/exchange_loop.h"

enum { MAX_BACKLOG = 256 << 10 };

/* Output that the handler has produced, and the event loop has yet to send. */
struct outbox {
    int status; /* 0 until the response begins */
    const char *content_type;
    struct buffer bytes;
    bool streamed, ended, handler_done;
};

struct exchange {
    /* Constant. */
    const struct route *route;
    void *context;
    char *path_rest;
    struct evkeyvalq query;
    struct evbuffer *body;
    struct event *wake;

    /* Loop thread only. */
    struct exchanges *all;
    LIST_ENTRY(exchange) link;
    pthread_t thread;
    struct evhttp_request *request; /* NULL once the response is out, or the client gone */
    bool began, ended;

    /* Under the lock. */
    pthread_mutex_t lock;
    pthread_cond_t drained;
    struct outbox outbox;
    size_t backlog; /* written by the handler, and not yet to the socket */
    bool client_left;
    void (*on_leave)(void *context);
    void *leave_context;
};

/* Called on the handler's thread. */

const struct route *exchange_route(const struct exchange *x)
{
    return x->route;
}

const char *exchange_path_rest(const struct exchange *x)
{
    return x->path_rest;
}

const char *exchange_query(const struct exchange *x, const char *name)
{
    return evhttp_find_header(&x->query, name);
}

struct str exchange_body(struct exchange *x)
{
    const char *data = (const char *)evbuffer_pullup(x->body, -1);
    return data ? (struct str){data, evbuffer_get_length(x->body)} : STR("");
}

static void post(struct exchange *x, struct outbox news, struct str bytes)
{
    pthread_mutex_lock(&x->lock);
    struct outbox *outbox = &x->outbox;
    if (news.status) {
        outbox->status = news.status;
        outbox->content_type = news.content_type;
        outbox->streamed = news.streamed;
    }
    outbox->ended |= news.ended;
    outbox->handler_done = news.handler_done;
    buffer_append_str(&outbox->bytes, bytes);
    x->backlog += bytes.length;
    event_active(x->wake, 0, 0);
    pthread_mutex_unlock(&x->lock);
}

void exchange_respond(struct exchange *x, int status, const char *content_type, struct str body)
{
    post(x, (struct outbox){.status = status, .content_type = content_type, .ended = true}, body);
}

void exchange_refuse(struct exchange *x, const struct refusal *refusal)
{
    struct buffer json = {0};
    x->route->write_refusal(refusal, &json);
    exchange_respond(x, refusal->status, "application/json", buffer_str(&json));
    buffer_free(&json);
    /* The message of a 400 stays out of the log, since it may quote the prompt. */
    if (refusal->status != HTTP_BADREQUEST)
        log_info("%s: refused with %d: %s", x->route->path, refusal->status, refusal->message);
    else if (refusal->exceeded_context)
        log_info("%s: refused with 400: the prompt is too long", x->route->path);
    else
        log_info("%s: refused with 400 for %s", x->route->path, refusal->field ? refusal->field : "its body");
}

void exchange_begin_stream(struct exchange *x, const char *content_type)
{
    post(x, (struct outbox){.status = HTTP_OK, .content_type = content_type, .streamed = true}, STR(""));
}

void exchange_write(struct exchange *x, struct str piece)
{
    post(x, (struct outbox){0}, piece);
}

void exchange_end_stream(struct exchange *x)
{
    post(x, (struct outbox){.ended = true}, STR(""));
}

static bool is_backed_up(const struct exchange *x)
{
    return x->backlog > MAX_BACKLOG && !x->client_left;
}

bool exchange_is_backed_up(struct exchange *x)
{
    pthread_mutex_lock(&x->lock);
    bool backed_up = is_backed_up(x);
    pthread_mutex_unlock(&x->lock);
    return backed_up;
}

void exchange_await_client(struct exchange *x)
{
    pthread_mutex_lock(&x->lock);
    while (is_backed_up(x))
        pthread_cond_wait(&x->drained, &x->lock);
    pthread_mutex_unlock(&x->lock);
}

void exchange_on_leave(struct exchange *x, void (*callback)(void *context), void *context)
{
    pthread_mutex_lock(&x->lock);
    x->on_leave = callback;
    x->leave_context = context;
    if (callback && x->client_left)
        callback(context);
    pthread_mutex_unlock(&x->lock);
}

static void *run_handler(void *argument)
{
    struct exchange *x = argument;
    x->route->handle(x, x->context);
    post(x, (struct outbox){.handler_done = true}, STR(""));
    return NULL;
}

/* Called on the event loop's thread. */

static void exchange_free(struct exchange *x)
{
    event_free(x->wake);
    evbuffer_free(x->body);
    buffer_free(&x->outbox.bytes);
    pthread_cond_destroy(&x->drained);
    pthread_mutex_destroy(&x->lock);
    evhttp_clear_headers(&x->query);
    free(x->path_rest);
    free(x);
}

static void on_response_end(void *argument, bool client_left)
{
    struct exchange *x = argument;
    if (client_left && !evhttp_request_get_connection(x->request)) /* evhttp leaves an unanswered request to us */
        evhttp_request_free(x->request);
    x->request = NULL;
    event_active(x->wake, 0, 0);
    if (!client_left)
        return;

    pthread_mutex_lock(&x->lock);
    x->client_left = true;
    if (x->on_leave)
        x->on_leave(x->leave_context);
    pthread_cond_signal(&x->drained);
    pthread_mutex_unlock(&x->lock);
}

static void hang_up(struct exchange *x)
{
    if (x->request)
        evhttp_connection_free(evhttp_request_get_connection(x->request));
}

static void on_output_drained(struct evhttp_connection *connection, void *argument)
{
    (void)connection;
    struct exchange *x = argument;
    pthread_mutex_lock(&x->lock);
    x->backlog = x->outbox.bytes.length;
    pthread_cond_signal(&x->drained);
    pthread_mutex_unlock(&x->lock);
}

static void add_headers(struct evhttp_request *request, int status, const char *content_type)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", content_type);
    evhttp_add_header(headers, "Cache-Control", "no-store");
    evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
    if (status == HTTP_SERVUNAVAIL)
        evhttp_add_header(headers, "Retry-After", "1");
}

void send_response(struct evhttp_request *request, int status, const char *content_type, struct str body)
{
    add_headers(request, status, content_type);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), body.data, body.length);
    evhttp_send_reply(request, status, NULL, NULL);
}

static void send_stream(struct exchange *x, const struct outbox *outbox)
{
    if (!x->began) {
        add_headers(x->request, outbox->status, outbox->content_type);
        evhttp_add_header(evhttp_request_get_output_headers(x->request), "X-Accel-Buffering", "no"); /* for proxies */
        evhttp_send_reply_start(x->request, outbox->status, NULL);
    }
    struct evbuffer *chunk = evhttp_request_get_output_buffer(x->request);
    evbuffer_add(chunk, buffer_str(&outbox->bytes).data, outbox->bytes.length);
    evhttp_send_reply_chunk_with_cb(x->request, chunk, on_output_drained, x);
    if (outbox->ended)
        evhttp_send_reply_end(x->request);
}

static void retire(struct exchange *x)
{
    struct exchanges *all = x->all;
    pthread_join(x->thread, NULL);
    LIST_REMOVE(x, link);
    exchange_free(x);
    if (!--all->count && all->stop_when_none)
        event_base_loopbreak(all->base);
}

static void on_wake(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct exchange *x = argument;
    pthread_mutex_lock(&x->lock);
    struct outbox outbox = x->outbox;
    x->outbox.bytes = (struct buffer){0};
    pthread_mutex_unlock(&x->lock);

    if (x->request && outbox.status && !x->ended) {
        if (outbox.streamed)
            send_stream(x, &outbox);
        else
            send_response(x->request, outbox.status, outbox.content_type, buffer_str(&outbox.bytes));
        x->began = true;
        x->ended = outbox.ended;
    }
    buffer_free(&outbox.bytes);
    if (outbox.handler_done && !x->request)
        retire(x);
}

bool exchange_start(struct exchanges *all, struct evhttp_request *request, const struct route *route,
                    const char *path_rest, void *context)
{
    struct exchange *x = xcalloc(1, sizeof *x);
    *x = (struct exchange){
        .route = route,
        .context = context,
        .path_rest = evhttp_uridecode(path_rest, 0, NULL),
        .body = evbuffer_new(),
        .wake = event_new(all->base, -1, 0, on_wake, x),
        .all = all,
        .request = request,
    };
    if (!x->path_rest || !x->body || !x->wake)
        abort(); /* as for any small allocation */
    evhttp_parse_query_str(evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request)), &x->query);
    pthread_mutex_init(&x->lock, NULL);
    pthread_cond_init(&x->drained, NULL);
    evbuffer_add_buffer(x->body, evhttp_request_get_input_buffer(request));
    if (os_start_thread(&x->thread, run_handler, x)) {
        exchange_free(x);
        return false;
    }

    LIST_INSERT_HEAD(&all->list, x, link);
    all->count++;
    connections_watch(all->connections, request, on_response_end, x);
    return true;
}

void exchanges_hang_up(struct exchanges *all)
{
    for (struct exchange *x = LIST_FIRST(&all->list); x; x = LIST_NEXT(x, link))
        hang_up(x);
}
