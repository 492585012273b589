/* Lets a signal handler wake a thread, whichever thread the signal went to. It is a pipe, so it can be polled too. */
#pragma once

#include <stdbool.h>

struct doorbell {
    int heard, rung; /* the pipe's ends */
};

/* With no descriptors left, it is one that never rings. */
struct doorbell doorbell_open(void);
void doorbell_close(struct doorbell bell);

void doorbell_ring(struct doorbell bell);
/* Whether it has rung since the last call, or does so in this time. */
bool doorbell_await(struct doorbell bell, int milliseconds);
