#include "server/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"

static void resume_accepting(evutil_socket_t fd, short what, void *listener)
{
    (void)fd, (void)what;
    evconnlistener_enable(listener);
}

/* Out of descriptors, the socket stays readable, and the loop would spin. */
static void pause_accepting(struct evconnlistener *listener, void *unused)
{
    (void)unused;
    log_warning("cannot accept a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &(struct timeval){.tv_sec = 1});
}

static void describe(evutil_socket_t fd, struct endpoint *endpoint)
{
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    char host[64] = "", port[8] = "";
    getsockname(fd, (struct sockaddr *)&address, &length);
    getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(endpoint->url, sizeof endpoint->url, address.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s",
             host, port);
    endpoint->loopback = !strncmp(host, "127.", 4) || !strcmp(host, "::1");
}

/* "localhost" has two addresses, and more clients try the IPv4 one. */
static const struct addrinfo *prefer_ipv4(const struct addrinfo *addresses)
{
    for (const struct addrinfo *a = addresses; a; a = a->ai_next)
        if (a->ai_family == AF_INET)
            return a;
    return addresses;
}

struct evconnlistener *listener_open(struct event_base *base, const char *host, int port, struct endpoint *endpoint,
                                     struct error *err)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int status = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (status) {
        error_set(err, ERROR_FAILED, "cannot listen on '%s': %s", host, gai_strerror(status));
        return NULL;
    }
    const struct addrinfo *address = prefer_ipv4(addresses);
    unsigned flags = LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC;
    struct evconnlistener *listener =
        evconnlistener_new_bind(base, NULL, NULL, flags, SOMAXCONN, address->ai_addr, (int)address->ai_addrlen);
    if (!listener)
        error_set(err, ERROR_FAILED, "cannot listen on %s port %d: %s%s", host, port, strerror(errno),
                  errno == EADDRINUSE ? "; choose another with --port" : "");
    freeaddrinfo(addresses);
    if (!listener)
        return NULL;

    evutil_socket_t fd = evconnlistener_get_fd(listener);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)); /* accepted sockets inherit it */
    evconnlistener_set_error_cb(listener, pause_accepting);
    describe(fd, endpoint);
    return listener;
}
