#include "server/server.h"

#include <event2/keyvalq_struct.h>
#include <event2/thread.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/os.h"
#include "server/exchange_loop.h"
#include "server/listener.h"
#include "server/page.h"
#include "server/router.h"

enum {
    MAX_EXCHANGES = 512,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_UNSUPPORTED_MEDIA = 415,
};

struct server {
    struct server_options options;
    struct endpoint endpoint;
    struct evhttp *http;
    struct exchanges exchanges;
    pthread_t thread;
    struct event *stop;
    _Atomic(void *) context; /* NULL until ready */
    atomic_bool drain;
};

static const char *header(struct evhttp_request *request, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

static void add_header(struct evhttp_request *request, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), name, value);
}

static const char *method_of(struct evhttp_request *request)
{
    switch (evhttp_request_get_command(request)) {
    case EVHTTP_REQ_GET:
    case EVHTTP_REQ_HEAD:
        return "GET";
    case EVHTTP_REQ_POST:
        return "POST";
    case EVHTTP_REQ_DELETE:
        return "DELETE";
    default:
        return "";
    }
}

static PRINTF_LIKE(4) bool refuse(struct evhttp_request *request, const struct route *route, int status,
                                  const char *format, ...)
{
    char message[512];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    const char *target = evhttp_request_get_uri(request);
    log_info("%.*s: refused with %d: %s", (int)MIN(strcspn(target, "?"), 200), target, status,
             message); /* a query may hold a key */
    struct buffer json = {0};
    route->write_refusal(&(struct refusal){.status = status, .message = message}, &json);
    send_response(request, status, "application/json", buffer_str(&json));
    buffer_free(&json);
    return false;
}

/* Each check returns false once it has answered the request. */

static bool check_source(const struct server *server, struct evhttp_request *request, const struct route *route)
{
    const char *host = header(request, "Host"), *origin = header(request, "Origin");
    if (!access_allows_host(&server->options.access, host))
        return refuse(request, route, HTTP_FORBIDDEN,
                      "the Host '%.100s' does not name this machine; to allow it, give --allow-origin http://%.100s",
                      host, host);
    if (!access_allows_origin(&server->options.access, origin, host))
        return refuse(request, route, HTTP_FORBIDDEN, "the Origin '%.100s' is not allowed; see --allow-origin", origin);
    if (origin) {
        add_header(request, "Access-Control-Allow-Origin", origin);
        add_header(request, "Vary", "Origin");
    }
    return true;
}

static bool check_request(const struct server *server, struct evhttp_request *request, const struct route *route)
{
    const char *authorization = header(request, "Authorization"), *key = header(request, "X-Api-Key");
    const char *target = evhttp_request_get_uri(request);
    int path_length = (int)MIN(strcspn(target, "?"), 200);
    if (!access_allows_key(&server->options.access, authorization, key)) {
        add_header(request, "WWW-Authenticate", "Bearer");
        return refuse(request, route, HTTP_UNAUTHORIZED, "the API key is %s",
                      authorization || key ? "wrong" : "missing");
    }
    if (!route->handle)
        return refuse(request, route, HTTP_NOTFOUND, "nothing is served at %.*s", path_length, target);
    if (strcmp(route->method, method_of(request)) != 0) {
        add_header(request, "Allow", route->method);
        return refuse(request, route, HTTP_BADMETHOD, "%.*s takes %s", path_length, target, route->method);
    }
    const char *encoding = header(request, "Content-Encoding");
    if (encoding && evutil_ascii_strcasecmp(encoding, "identity"))
        return refuse(request, route, HTTP_UNSUPPORTED_MEDIA, "Content-Encoding '%.40s' is not supported", encoding);
    return true;
}

static bool check_body(struct evhttp_request *request, const struct route *route, enum body_verdict verdict)
{
    switch (verdict) {
    case BODY_ACCEPTED:
        return true;
    case BODY_TOO_LARGE:
        return refuse(request, route, HTTP_ENTITYTOOLARGE, "the request body is larger than %d MiB", MAX_BODY_MIB);
    case BODY_OVER_BUDGET:
        return refuse(request, route, HTTP_SERVUNAVAIL, "the requests in progress fill the %d MiB kept for bodies",
                      BODY_BUDGET_MIB);
    default: /* the headers failed the access rules as they came, but pass as evhttp joined them */
        return refuse(request, route, HTTP_BADREQUEST, "a header is folded over several lines");
    }
}

static void answer_preflight(struct evhttp_request *request)
{
    const char *wanted = header(request, "Access-Control-Request-Headers");
    if (wanted)
        add_header(request, "Access-Control-Allow-Headers", wanted);
    add_header(request, "Access-Control-Allow-Methods", "GET, POST, DELETE");
    add_header(request, "Access-Control-Max-Age", "600");
    evhttp_send_reply(request, HTTP_NOCONTENT, NULL, NULL);
}

/* NULL when the server can answer. */
static const char *unready_state(const struct server *server)
{
    void *context = server->context;
    if (context && server->options.has_failed(context))
        return "failed";
    if (server->exchanges.stop_when_none)
        return "stopping";
    return context ? NULL : "loading";
}

static void answer_health(const struct server *server, struct evhttp_request *request)
{
    const char *state = unready_state(server);
    char *json = xformat("{\"status\":\"%s\"}", state ? state : "ok");
    send_response(request, state ? HTTP_SERVUNAVAIL : HTTP_OK, "application/json", str_from(json));
    free(json);
}

static void dispatch(struct server *server, struct evhttp_request *request, const struct route *route, const char *rest)
{
    const char *state = unready_state(server);
    if (state && !strcmp(state, "failed"))
        refuse(request, route, HTTP_SERVUNAVAIL, "the device has failed, and the server is about to exit");
    else if (state)
        refuse(request, route, HTTP_SERVUNAVAIL, "the server is %s", state);
    else if (server->exchanges.count >= MAX_EXCHANGES ||
             !exchange_start(&server->exchanges, request, route, rest, server->context))
        refuse(request, route, HTTP_SERVUNAVAIL, "too many requests are in progress");
}

static void answer(struct server *server, struct evhttp_request *request, const char *path)
{
    enum body_verdict verdict = connections_begin_response(server->exchanges.connections, request);
    const char *rest;
    const struct route *route = router_find(server->options.routes, method_of(request), path, &rest);
    if (!check_source(server, request, route))
        return;
    if (!strcmp(method_of(request), "GET") && page_answer(request, path))
        return;
    if (evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS)
        answer_preflight(request);
    else if (!strcmp(path, "/health"))
        answer_health(server, request);
    else if (check_request(server, request, route) && check_body(request, route, verdict))
        dispatch(server, request, route, rest);
}

static void on_request(struct evhttp_request *request, void *server)
{
    /* evhttp would take the "v1" of "//v1/models" for a host, so its parse serves only for a proxy's full URL. */
    const char *target = evhttp_request_get_uri(request);
    if (target[0] != '/')
        target = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    char *path = router_normalize(target ? target : "");
    answer(server, request, path);
    free(path);
}

static void on_stop(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct server *server = argument;
    server->exchanges.stop_when_none = true;
    if (!server->drain)
        exchanges_hang_up(&server->exchanges);
    if (!server->exchanges.count)
        event_base_loopbreak(server->exchanges.base);
}

static void *run_loop(void *base)
{
    event_base_loop(base, EVLOOP_NO_EXIT_ON_EMPTY);
    return NULL;
}

static bool create_loop(struct server *server, struct error *err)
{
    struct event_base *base = server->exchanges.base = evthread_use_pthreads() ? NULL : event_base_new();
    struct evhttp *http = server->http = base ? evhttp_new(base) : NULL;
    server->stop = http ? event_new(base, -1, 0, on_stop, server) : NULL;
    if (!server->stop)
        return failure(err, "cannot create the event loop");
    evhttp_set_gencb(http, on_request, server);
    evhttp_set_allowed_methods(http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST | EVHTTP_REQ_PUT |
                                         EVHTTP_REQ_PATCH | EVHTTP_REQ_DELETE | EVHTTP_REQ_OPTIONS);
    server->exchanges.connections = connections_new(base, http, &server->options.access);
    return true;
}

static bool listen_and_run(struct server *server, struct error *err)
{
    struct server_options *options = &server->options;
    struct event_base *base = server->exchanges.base;
    struct evconnlistener *listener = listener_open(base, options->host, options->port, &server->endpoint, err);
    if (!listener)
        return false;
    options->access.loopback = server->endpoint.loopback;
    if (!options->access.loopback && !options->access.key_count)
        log_warning("ANYONE who can reach %s can use this server; set --api-key", server->endpoint.url);
    if (!evhttp_bind_listener(server->http, listener) || os_start_thread(&server->thread, run_loop, base))
        return failure(err, "cannot start the event loop");
    return true;
}

static void server_free(struct server *server)
{
    if (server->stop)
        event_free(server->stop);
    if (server->http)
        evhttp_free(server->http);
    if (server->exchanges.connections)
        connections_free(server->exchanges.connections);
    if (server->exchanges.base)
        event_base_free(server->exchanges.base);
    free(server);
}

struct server *server_start(const struct server_options *options, struct error *err)
{
    struct server *server = xcalloc(1, sizeof *server);
    server->options = *options;
    if (create_loop(server, err) && listen_and_run(server, err))
        return server;
    server_free(server);
    return NULL;
}

const char *server_url(const struct server *server)
{
    return server->endpoint.url;
}

void server_set_ready(struct server *server, void *context)
{
    server->context = context;
}

void server_stop(struct server *server, bool drain)
{
    server->drain = drain;
    event_active(server->stop, 0, 0);
    pthread_join(server->thread, NULL);
    server_free(server);
}
