/* The thread pool, and the library's entry points.
 *
 * The caller is worker 0. The others spin between runs for SPIN_NS, which bridges the gap between two
 * tokens or a short GPU segment, and then sleep, so an idle process uses no CPU.
 */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "simd.h"

#define SPIN_NS 3000000
#define SPINS_BEFORE_YIELD 1024
#define SLICE_NS 1000000   /* a yield that takes longer has let another program run */
#define CROWDED_NS 100000000

#define X(name, function, Args) KERNEL_##name,
typedef enum { KERNELS(X) } Kernel;
#undef X

typedef struct {
    int kernel;
    const void *args;
} Call;

typedef struct {
    _Alignas(128) atomic_uint value;
} Counter;

struct Pool {
    Counter runs, arrived, released, sleepers;
    _Atomic int64_t crowded_until, last_slice;
    _Alignas(128) int count;
    int stopping;
    const Call *calls;
    int call_count, position;
    int calls_done; /* of a run that has paused */
    /* The barrier after which all leave the run. Phases alternate, since a slow worker may still read the last. */
    atomic_uint pause_phase[2];
    int64_t *stamps, *stamp_base;
    Counter *taken; /* [2][count] tasks taken from each share; phases alternate between the two */
    Worker *workers;
    pthread_t *threads;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
};

EXPORT int64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t pause_ns = 200000000;

EXPORT const char *instruction_set(void) { return INSTRUCTION_SET; }

/* Whether slices keep being lost. Overlapping losses count once: a paused machine stalls all workers alike. */
static int note_lost_slice(Pool *pool, int64_t start, int64_t end) {
    int64_t previous = atomic_exchange(&pool->last_slice, end);
    return previous <= start && start - previous < end - start;
}

/* Waits for `counter` to leave `old`: by spinning, then by yielding, since the worker awaited may need this
 * core, and after SPIN_NS asleep. Where other programs want the cores, each yield gives away a whole
 * time slice, while a sleeper is woken at once. So when that recurs, waiters sleep without yielding. */
static void await_change(Pool *pool, Counter *counter, unsigned old) {
    for (int spins = 0; spins < SPINS_BEFORE_YIELD; spins++) {
        if (atomic_load_explicit(&counter->value, memory_order_acquire) != old) return;
        cpu_relax();
    }
    int64_t now = clock_ns(), deadline = now + SPIN_NS;
    while (now < deadline && now > atomic_load_explicit(&pool->crowded_until, memory_order_relaxed)) {
        sched_yield();
        int64_t before = now;
        now = clock_ns();
        if (now - before > SLICE_NS && note_lost_slice(pool, before, now)) atomic_store(&pool->crowded_until, now + CROWDED_NS);
        if (atomic_load_explicit(&counter->value, memory_order_acquire) != old) return;
    }
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers.value, 1);
    while (atomic_load(&counter->value) == old) pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers.value, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void advance(Pool *pool, Counter *counter) {
    atomic_fetch_add(&counter->value, 1);
    if (atomic_load(&pool->sleepers.value)) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
    }
}

void barrier(Worker *w) {
    Pool *pool = w->pool;
    unsigned phase = ++w->phase;
    w->victim = 0;
    atomic_store_explicit(&pool->taken[phase % 2 * w->count + w->index].value, 0, memory_order_relaxed);
    if (atomic_fetch_add(&pool->arrived.value, 1) + 1 == phase * w->count) advance(pool, &pool->released);
    else await_change(pool, &pool->released, phase - 1);
}

int next_task(Worker *w, int total) {
    for (; w->victim < w->count; w->victim++) {
        int owner = (w->index + w->victim) % w->count;
        unsigned first = (int64_t)total * owner / w->count, end = (int64_t)total * (owner + 1) / w->count;
        atomic_uint *taken = &w->pool->taken[w->phase % 2 * w->count + owner].value;
        if (first == end || first + atomic_load_explicit(taken, memory_order_relaxed) >= end) continue;
        unsigned task = first + atomic_fetch_add_explicit(taken, 1, memory_order_relaxed);
        if (task < end) return task;
    }
    return -1;
}

void run_other(Worker *w, const OtherArgs *a) { ((void (*)(Worker *, const void *))a->function)(w, a->args); }

/* Returns how many calls were made. */
static int run_calls(Worker *w) {
    /* Copied, because the caller may post the next run while a worker is still leaving this one. */
    const Call *calls = w->pool->calls;
    int count = w->pool->call_count;
    int64_t *stamps = w->index == 0 ? w->pool->stamps : NULL;
    int64_t deadline = w->index == 0 ? clock_ns() + pause_ns : 0;
    w->position = w->pool->position;
    for (int n = 0; n < count; n++) {
        if (stamps) stamps[2 * n] = clock_ns();
        switch ((Kernel)calls[n].kernel) {
#define X(name, function, Args) case KERNEL_##name: function(w, calls[n].args); break;
            KERNELS(X)
#undef X
        }
        if (w->index == 0 && clock_ns() >= deadline) atomic_store(&w->pool->pause_phase[(w->phase + 1) % 2], w->phase + 1);
        barrier(w);
        if (stamps) stamps[2 * n + 1] = clock_ns();
        if (atomic_load_explicit(&w->pool->pause_phase[w->phase % 2], memory_order_relaxed) == w->phase) return n + 1;
    }
    return count;
}

static void *work(void *worker) {
    Worker *w = worker;
    for (unsigned done = 0;; done++) {
        await_change(w->pool, &w->pool->runs, done);
        if (w->pool->stopping) return NULL;
        run_calls(w);
    }
}

/* Sets what the following runs share. */
EXPORT void pool_begin(Pool *pool, int position, int64_t *stamp_base) {
    pool->position = position;
    pool->stamp_base = stamp_base;
    pool->calls_done = 0;
}

/* `count` is at least 1. Unless `first_stamp` is -1, each call's start and end are stamped from there on. */
EXPORT int pool_run(Pool *pool, const Call *calls, int count, int first_stamp) {
    int done = pool->calls_done < count ? pool->calls_done : 0;
    int64_t *stamps = first_stamp < 0 ? NULL : pool->stamp_base + first_stamp + 2 * done;
    int64_t started = stamps ? clock_ns() : 0;
    /* Waking the workers for one embedding row would cost more than the row. */
    const GatherArgs *rows = count == 1 && calls->kernel == KERNEL_GATHER ? calls->args : NULL;
    if (rows && rows->tokens == 1) {
        gather(&(Worker){.count = 1}, rows);
        if (stamps) stamps[1] = clock_ns();
    } else {
        pool->calls = calls + done;
        pool->call_count = count - done;
        pool->stamps = stamps;
        advance(pool, &pool->runs);
        pool->calls_done = (done + run_calls(&pool->workers[0])) % count;
    }
    if (stamps) stamps[0] = started; /* waking a sleeper takes microseconds, which belong to the first call */
    return pool->calls_done ? PAUSED : 0;
}

/* One call inside an NVTX range, given by its attributes and NVTX's push and pop. */
EXPORT int pool_run_in_range(Pool *pool, const Call *call, int first_stamp, const void *attributes,
                             int (*push)(const void *), int (*pop)(void)) {
    clock_ns(); /* brings the clock's code into the cache before the range opens */
    push(attributes);
    int64_t start = clock_ns();
    pool_run(pool, call, 1, -1);
    int64_t end = clock_ns();
    pop();
    if (first_stamp >= 0) pool->stamp_base[first_stamp] = start, pool->stamp_base[first_stamp + 1] = end;
    return 0;
}

EXPORT void pool_close(Pool *pool) {
    pool->stopping = 1;
    advance(pool, &pool->runs);
    for (int n = 1; n < pool->count; n++) pthread_join(pool->threads[n], NULL);
    pthread_mutex_destroy(&pool->mutex);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}

/* Null if the memory or the threads cannot be had. */
EXPORT Pool *pool_open(int count) {
    size_t books = sizeof(Pool) + count * (2 * sizeof(Counter) + sizeof(Worker));
    Pool *pool;
    if (posix_memalign((void **)&pool, 128, books + count * (SCRATCH_BYTES + sizeof(pthread_t)))) return NULL;
    memset(pool, 0, books);
    char *scratch = (char *)pool + books;
    pool->taken = (Counter *)(pool + 1);
    pool->workers = (Worker *)(pool->taken + 2 * count);
    pool->threads = (pthread_t *)(scratch + (size_t)count * SCRATCH_BYTES);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (int n = 0; n < count; n++)
        pool->workers[n] = (Worker){pool, n, count, .scratch = scratch + (size_t)n * SCRATCH_BYTES};

    /* Workers inherit a full signal mask, so that Ctrl-C reaches the interpreter's thread. */
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->count = 1; pool->count < count; pool->count++)
        if (pthread_create(&pool->threads[pool->count], NULL, work, &pool->workers[pool->count])) break;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool->count == count) return pool;
    pool_close(pool);
    return NULL;
}
