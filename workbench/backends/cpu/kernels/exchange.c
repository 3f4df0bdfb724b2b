/* The CPU's side of exchange_args.h. The calling thread runs these between the pool's segments. */
#include "exchange_args.h"
#include "pool.h"
#include "simd.h"

#define POLL_NS 1000000
#define STILL_RUNNING 600 /* CUDA_ERROR_NOT_READY */
#define ENDED_EARLY (-2)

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
            int expert = a->own_ids[j], is_own = IS_MISS(m, expert) && rank++ >= crossing;
            a->own_homes[expert] = is_own ? expert : -1;
            a->chosen[j] = a->first_id + expert;
        }
    }
    a->tallies[TALLY_ON_GPU] = a->tokens * m->used - on_cpu;
    a->tallies[TALLY_ON_CPU] = on_cpu;
    a->tallies[TALLY_OVER_LINK] = over_link;
    return 0;
}
