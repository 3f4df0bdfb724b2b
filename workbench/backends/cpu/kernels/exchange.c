/* The CPU's side of exchange_args.h. The calling thread runs these between the pool's segments. */
#include <math.h>

#include "exchange_args.h"
#include "pool.h"
#include "simd.h"

#define POLL_NS 1000000
#define STILL_RUNNING 600 /* CUDA_ERROR_NOT_READY */
#define ENDED_EARLY (-2)
#define BYTES_BETWEEN_POLLS 1024

EXPORT int lower_flags(Flags *flags) {
    *flags = (Flags){.state = RUNNING};
    return 0;
}

/* Waits until the GPU has posted `number` rows. `query(stream)` tells whether it still can: it returns 0 once the
 * work has ended, or the error that ended it. */
EXPORT int await_rows(Flags *flags, intptr_t number, int (*query)(void *), void *stream) {
    int64_t start = clock_ns(), next_poll = start + POLL_NS;
    while (__atomic_load_n(&flags->posted, __ATOMIC_ACQUIRE) < number) {
        cpu_relax();
        int64_t now = clock_ns();
        if (now < next_poll) continue;
        int status = query(stream);
        if (__atomic_load_n(&flags->posted, __ATOMIC_ACQUIRE) >= number) break;
        if (status != STILL_RUNNING) return status ? status : ENDED_EARLY;
        if (now - start > pause_ns) return PAUSED;
        next_poll = now + POLL_NS;
    }
    return __atomic_load_n(&flags->state, __ATOMIC_ACQUIRE) == RUNNING ? 0 : ENDED_EARLY;
}

EXPORT int answer(Flags *flags, intptr_t number) {
    __atomic_store_n(&flags->answered, number, __ATOMIC_RELEASE);
    return 0;
}

/* Returns 0 once the GPU has posted. */
static int prefetch_share(const Worker *w, const PrefetchArgs *a, int expert) {
    for (int m = 0; m < MAX_GUESSED_MATRICES; m++) {
        const char *matrix = (const char *)a->matrices[m] + (size_t)expert * a->expert_bytes[m];
        int end = share_start(w, a->expert_bytes[m], w->index + 1);
        for (int at = share_start(w, a->expert_bytes[m], w->index); at < end; at += BYTES_BETWEEN_POLLS) {
            if (__atomic_load_n(&a->flags->posted, __ATOMIC_RELAXED) >= a->number) return 0;
            for (int line = 0; line < BYTES_BETWEEN_POLLS; line += 64) __builtin_prefetch(matrix + at + line, 0, 2);
        }
    }
    return 1;
}

/* Each worker takes the rows that it will multiply; see one_tokens_experts. A wrong guess changes no result. */
EXPORT void prefetch_guesses(Worker *w, const PrefetchArgs *a) {
    float scores[MAX_EXPERTS];
    for (int e = 0; e < a->experts; e++) scores[e] = a->bias ? 1 / (1 + expf(-a->logits[e])) + a->bias[e] : a->logits[e];
    for (int rank = 0, read = 0; rank < a->likely && read < a->most; rank++) {
        int best = 0;
        for (int e = 1; e < a->experts; e++) if (scores[e] > scores[best]) best = e;
        scores[best] = -INFINITY;
        if (a->homes[best] >= 0) continue;
        if (!prefetch_share(w, a, best)) return;
        read++;
    }
}

EXPORT int claim(const ClaimArgs *a) {
    const Misses *m = &a->misses;
    int on_cpu = 0, over_link = 0;
    for (int token = 0; token < a->tokens; token++) {
        int missed = 0;
        for (int j = 0; j < m->used; j++) {
            float id = m->ids[(size_t)token * a->stride + j];
            a->own_ids[j] = id >= 0 && id < a->experts ? id : 0;
            missed += IS_MISS(m, (int)a->own_ids[j]);
        }
        int crossing = m->link_counts ? m->link_counts[missed] : 0;
        over_link += crossing;
        on_cpu += missed - crossing;
        for (int j = 0, rank = 0; j < m->used; j++) {
            int expert = a->own_ids[j], is_own = IS_MISS(m, expert) && rank++ < missed - crossing;
            a->own_homes[expert] = is_own ? expert : -1;
            a->chosen[j] = a->first_id + expert;
        }
    }
    a->tallies[TALLY_ON_GPU] = a->tokens * m->used - on_cpu;
    a->tallies[TALLY_ON_CPU] = on_cpu;
    a->tallies[TALLY_OVER_LINK] = over_link;
    return 0;
}
