/* What the files behind roton.h share. */
#pragma once

#include "chat/service.h"
#include "roton.h"

struct roton_model {
    struct service *service;
};

/* Each keeps the message for roton_last_error, and returns the status. */
enum roton_status library_fail(const struct error *err);
PRINTF_LIKE(1) enum roton_status library_refuse(const char *format, ...);
