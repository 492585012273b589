/* The HTTP APIs, as routes for the server. */
#pragma once

#include "api/response_store.h"
#include "chat/service.h"
#include "server/exchange.h"

/* The context that every route's handler is given. */
struct api {
    struct service *service;
    struct response_store *responses;
};

extern const struct route api_routes[];
