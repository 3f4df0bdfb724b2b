/* What a kernel sees of the thread pool. Every worker runs every kernel, and a barrier follows each. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "args.h"

#define EXPORT __attribute__((visibility("default")))
#define SCRATCH_BYTES (512 * 1024)

typedef struct Pool Pool;

typedef struct {
    Pool *pool;
    int index, count;
    int position;  /* of the batch's first token */
    void *scratch; /* SCRATCH_BYTES of the worker's own */
    unsigned phase;
    int victim; /* how many workers' shares this one has found empty in this phase */
} __attribute__((aligned(128))) Worker;

EXPORT int64_t clock_ns(void);

/* Work that has gone on for `pause_ns` returns PAUSED, so that Python can see a Ctrl-C, and goes on when it
 * is called again. */
#define PAUSED (-1)
EXPORT extern int64_t pause_ns;

void barrier(Worker *w);

/* The next of `total` tasks, or -1. A worker goes through its own contiguous share first, which keeps
 * its prefetching useful, and then helps the others. At most one such loop between two barriers. */
int next_task(Worker *w, int total);

#define FOR_TASKS(task, w, total) for (int task; (task = next_task(w, total)) >= 0;)

static inline int share_start(const Worker *w, int total, int index) { return (int64_t)total * index / w->count; }

/* An even share in place of tasks, for work that neighbours have in common. */
#define FOR_SHARE(i, w, total) for (int i = share_start(w, total, w->index); i < share_start(w, total, w->index + 1); i++)

#define X(name, function, Args) void function(Worker *w, const Args *a);
KERNELS(X)
#undef X

/* 1 / sqrt(mean(x^2) + epsilon) */
float inverse_rms(const float *x, int size, float epsilon);
