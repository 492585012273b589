/* The figures of /metrics, in Prometheus's text format. */
#pragma once

#include "base/buffer.h"
#include "chat/service.h"

#define METRICS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

void metrics_write(struct service *service, struct buffer *out);
