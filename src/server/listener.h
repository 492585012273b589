/* The listening socket. */
#pragma once

#include <event2/listener.h>

#include "base/error.h"

struct endpoint {
    char url[128]; /* with the port that was really taken */
    bool loopback;
};

/* Port 0 takes any that is free. */
struct evconnlistener *listener_open(struct event_base *base, const char *host, int port, struct endpoint *endpoint,
                                     struct error *err);
