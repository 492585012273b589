#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Seconds on a clock that never steps back. */
double clock_seconds(void);

/* pthread_cond_wait, until a finite deadline on that clock. False once it has passed. */
bool clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);
