/* Routing for a mixture of experts; the products themselves are in linear.c. See Routing in args.h. */
#include <math.h>

#include "functions.h"
#include "linear.h"

#define TASK_FLOATS 128

/* Takes the largest out of `choice_scores`, the first of equals. */
static int take_best(float *choice_scores, int count) {
    int best = 0;
    for (int i = 1; i < count; i++) if (choice_scores[i] > choice_scores[best]) best = i;
    choice_scores[best] = -INFINITY;
    return best;
}

static void keep_best_groups(const RouteArgs *a, float *choice_scores) {
    float worth[MAX_EXPERTS];
    int size = a->experts / a->groups;
    for (int g = 0; g < a->groups; g++) {
        float best = -INFINITY, second = -INFINITY;
        for (int e = g * size; e < (g + 1) * size; e++) second = fmaxf(second, fminf(best, choice_scores[e])), best = fmaxf(best, choice_scores[e]);
        worth[g] = a->sigmoid && size > 1 ? best + second : best;
    }
    for (int n = 0; n < a->groups_used; n++) take_best(worth, a->groups);
    for (int e = 0; e < a->experts; e++) if (worth[e / size] != -INFINITY) choice_scores[e] = -3e30f;
}

/* A NaN loses to everything, so the choice is valid whatever the logits are. */
static void route_token(const RouteArgs *a, int token) {
    float scores[MAX_EXPERTS + LANES], choice_scores[MAX_EXPERTS], top = -INFINITY, total = 0;
    float *out = a->out + (size_t)token * a->stride, *ids = out + a->width, *weights = ids + a->used;
    memcpy(out, a->x + (size_t)token * a->width, a->width * sizeof(float));
    if (a->norm) {
        float factor = inverse_rms(out, a->width, a->epsilon);
        for (int i = 0; i < a->width; i++) out[i] = out[i] * factor * a->norm[i];
    }
    memset(ids, 0, (a->stride - a->width) * sizeof(float));
    for (int e = 0; e < a->experts; e++) top = fmaxf(top, choice_scores[e] = fmaxf(a->logits[(size_t)token * a->experts + e], -1e30f));
    for (int e = 0; e < a->experts; e += LANES) {
        vf logits = load_floats(choice_scores + e, a->experts - e);
        STORE(scores + e, a->sigmoid ? logistic(logits) : vexp(logits - top));
    }
    for (int e = 0; e < a->experts; e++) total += scores[e];
    for (int e = 0; e < a->experts; e++) {
        if (!a->sigmoid) scores[e] /= total;
        if (a->bias || a->groups > 1) choice_scores[e] = fminf(fmaxf(scores[e] + (a->bias ? a->bias[e] : 0), -1e30f), 1e30f);
    }
    if (a->groups > 1) keep_best_groups(a, choice_scores);
    for (int j = 0; j < a->forced_count; j++) choice_scores[a->forced[token * a->forced_count + j]] = 1e36f / (j + 1);
    total = 0;
    for (int j = 0; j < a->used; j++) {
        int best = take_best(choice_scores, a->experts);
        ids[j] = best;
        total += scores[best];
        weights[j] = scores[best] * a->scale * (a->expert_scales ? a->expert_scales[best] : 1);
        __atomic_fetch_add(a->counts + best, 1, __ATOMIC_RELAXED);
    }
    for (int j = 0; a->normalised && j < a->used; j++) weights[j] /= fmaxf(total, 1e-20f);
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
            for (int j = 0; j < a->used; j++) {
                if (a->homes && a->homes[(int)a->ids[token * a->stride + j]] < 0) continue;
                sum += load_floats(a->slots + (token * a->used + j) * a->width + i, end - i) * a->weights[token * a->stride + j];
            }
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
        int is_here = !r->homes || r->homes[expert] >= 0;
        for (int done = 0; is_here && done < count; done += TILE_TOKENS)
            r->groups[1 + groups++] = (SlotGroup){expert, first + done, min_int(TILE_TOKENS, count - done)};
        next[expert] = first;
        first += count;
    }
    r->groups[0].count = groups;
    for (int slot = 0; slot < a->slots; slot++) r->order[next[EXPERT_OF(r, slot)]++] = slot;
}
