/* The host's bookkeeping around each token with an expert cache, and the policy that routing/steady.py defines. After
 * a token has swept the CPU's caches, Python would take a tenth of the token's time for it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "exchange_args.h"
#include "pool.h"

typedef struct {
    double key;
    int place; /* decides between equal keys */
    int id;
} Ranked;

static int ascending(const void *first, const void *second) {
    const Ranked *a = first, *b = second;
    return a->key < b->key ? -1 : a->key > b->key ? 1 : a->place - b->place;
}

static void admit(Tenancy *t, int id, int home) {
    t->steady.held[home] = id;
    t->moves[t->arriving++] = (Move){id, home};
}

/* The last token's admissions have arrived, and this one chose `count` different ids. */
EXPORT int steady_step(Tenancy *t, const int *chosen, intptr_t count) {
    Steady *s = &t->steady;
    double *counts = s->counts;
    for (int n = 0; n < t->arriving; n++) t->table[t->moves[n].id] = t->moves[n].home;
    t->arriving = 0;
    if (s->tokens == s->rescaled_after * s->half_life) {
        for (int id = 0; id < t->blocks * t->experts; id++) counts[id] *= pow(2, -s->rescaled_after);
        s->tokens = 0;
    }
    double weight = pow(2, (double)s->tokens++ / s->half_life);
    Ranked *missed = s->sorted;
    int misses = 0;
    for (int n = 0; n < count; n++) {
        counts[chosen[n]] += weight;
        if (t->table[chosen[n]] < 0) missed[misses++] = (Ranked){-counts[chosen[n]], n, chosen[n]};
    }
    qsort(missed, misses, sizeof(Ranked), ascending);

    int held = s->filled, next = 0, beatable = 0;
    for (; next < misses && s->filled < s->slots; next++) admit(t, missed[next].id, s->filled++);
    if (next == misses) return 0;
    Ranked *weakest = missed + misses;
    for (int home = 0; home < held; home++) {
        double bar = counts[s->held[home]] + weight * s->margin;
        if (bar < -missed[next].key) weakest[beatable++] = (Ranked){bar, home, s->held[home]};
    }
    qsort(weakest, beatable, sizeof(Ranked), ascending);
    for (int n = 0; n < beatable && next < misses && weakest[n].key < -missed[next].key; n++, next++) {
        t->table[weakest[n].id] = -1;
        admit(t, missed[next].id, weakest[n].place);
    }
    return 0;
}

/* Writes what a pass that is not offloaded uploads. Only one that `admits` moves experts. */
EXPORT int publish(Tenancy *t, intptr_t admits) {
    memcpy(t->sent_table, t->table, (size_t)t->blocks * t->experts * sizeof(int));
    memset(t->tallies, 0, (t->blocks + 1) * TALLIES * sizeof(long long));
    long long *all = t->tallies + t->blocks * TALLIES;
    all[0] = t->sent_moves->count = admits ? t->arriving : 0;
    for (int n = 0; n < all[0]; n++) {
        int block = t->moves[n].id / t->experts;
        ((Move *)(t->sent_moves + 1))[n] = t->moves[n];
        t->tallies[block * TALLIES + TALLY_ADMITTED]++;
        all[1] += t->expert_bytes[block];
    }
    return 0;
}

/* Once every block of a token has been claimed, and its admissions are on their way. */
EXPORT int close_token(Tenancy *t) {
    for (int n = 0; n < t->blocks * TALLIES; n++) t->totals[n % TALLIES] += t->tallies[n];
    return t->steady.half_life ? steady_step(t, t->chosen, t->blocks * t->used) : 0;
}
