/* The expert cache's own policy, as routing/steady.py defines it. After a token has swept the CPU's caches, NumPy
 * would take a twentieth of the token's time for it. */
#include <math.h>
#include <stdlib.h>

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

static void admit(Steady *s, int id, int home) {
    s->held[home] = id;
    s->moves[s->arriving++] = (Move){id, home};
}

/* The last token's admissions have arrived, and this one chose `count` different ids. */
EXPORT int steady_step(Steady *s, const int *chosen, intptr_t count) {
    double *counts = s->counts;
    for (int n = 0; n < s->arriving; n++) s->table[s->moves[n].id] = s->moves[n].home;
    s->arriving = 0;
    if (s->tokens == s->rescaled_after * s->half_life) {
        for (int id = 0; id < s->ids; id++) counts[id] *= pow(2, -s->rescaled_after);
        s->tokens = 0;
    }
    double weight = pow(2, (double)s->tokens++ / s->half_life);
    Ranked *missed = s->sorted;
    int misses = 0;
    for (int n = 0; n < count; n++) {
        counts[chosen[n]] += weight;
        if (s->table[chosen[n]] < 0) missed[misses++] = (Ranked){-counts[chosen[n]], n, chosen[n]};
    }
    qsort(missed, misses, sizeof(Ranked), ascending);

    int held = s->filled, next = 0, beatable = 0;
    for (; next < misses && s->filled < s->slots; next++) admit(s, missed[next].id, s->filled++);
    if (next == misses) return 0;
    Ranked *weakest = missed + misses;
    for (int home = 0; home < held; home++) {
        double bar = counts[s->held[home]] * s->margin;
        if (bar < -missed[next].key) weakest[beatable++] = (Ranked){bar, home, s->held[home]};
    }
    qsort(weakest, beatable, sizeof(Ranked), ascending);
    for (int n = 0; n < beatable && next < misses && weakest[n].key < -missed[next].key; n++, next++) {
        s->table[weakest[n].id] = -1;
        admit(s, missed[next].id, weakest[n].place);
    }
    return 0;
}
