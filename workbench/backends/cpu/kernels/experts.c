/* Routing for a mixture of experts; the products themselves are in linear.c. See Routing in args.h. */
#include <math.h>

#include "linear.h"

#define TASK_FLOATS 512

/* A NaN loses to everything, so the choice is valid whatever the logits are. */
static void route_token(const RouteArgs *a, int token) {
    float left[MAX_EXPERTS], *out = a->out + (size_t)token * a->stride, *ids = out + a->width, *weights = ids + a->used;
    memcpy(out, a->x + (size_t)token * a->width, a->width * sizeof(float));
    memset(ids, 0, (a->stride - a->width) * sizeof(float));
    for (int e = 0; e < a->experts; e++) left[e] = fmaxf(a->logits[(size_t)token * a->experts + e], -1e30f);
    float top = 0, total = 0;
    for (int j = 0; j < a->used; j++) {
        int best = 0;
        for (int e = 1; e < a->experts; e++) if (left[e] > left[best]) best = e;
        if (j == 0) top = left[best];
        ids[j] = best;
        total += weights[j] = expf(left[best] - top);
        left[best] = -INFINITY;
        __atomic_fetch_add(a->counts + best, 1, __ATOMIC_RELAXED);
    }
    for (int j = 0; j < a->used; j++) weights[j] /= total;
}

void route(Worker *w, const RouteArgs *a) {
    FOR_TASKS(token, w, a->tokens) route_token(a, token);
}

void combine(Worker *w, const CombineArgs *a) {
    int pieces = ceil_div(a->width, TASK_FLOATS);
    FOR_TASKS(task, w, a->tokens * pieces) {
        size_t token = task / pieces;
        int first = task % pieces * TASK_FLOATS, end = min_int(a->width, first + TASK_FLOATS);
        for (int i = first; i < end; i += LANES) {
            vf sum = {0};
            for (int j = 0; j < a->used; j++)
                sum += load_floats(a->slots + (token * a->used + j) * a->width + i, end - i) * a->weights[token * a->stride + j];
            if (a->residual) sum += load_floats(a->residual + token * a->width + i, end - i);
            store_floats(a->out + token * a->width + i, sum, end - i);
        }
    }
}

void group_slots(const LinearArgs *a) {
    const Routing *r = &a->routing;
    int next[MAX_EXPERTS] = {0}, groups = 0, first = 0;
    for (int slot = 0; slot < a->slots; slot++) next[EXPERT_OF(r, slot)]++;
    for (int expert = 0; expert < r->experts; expert++) {
        int count = next[expert];
        for (int done = 0; done < count; done += TILE_TOKENS)
            r->groups[1 + groups++] = (SlotGroup){expert, first + done, min_int(TILE_TOKENS, count - done)};
        next[expert] = first;
        first += count;
    }
    r->groups[0].count = groups;
    for (int slot = 0; slot < a->slots; slot++) r->order[next[EXPERT_OF(r, slot)]++] = slot;
}
