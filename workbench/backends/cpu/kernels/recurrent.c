/* The gated delta net. Tokens follow each other, so workers share out the state instead. */
#include <math.h>

#include "pool.h"
#include "simd.h"

#define TASK_CHANNELS 128
#define TASK_ROWS 32 /* of a head's state, which then stay in L1 through all tokens */

INLINE void convolve_some(const ConvolutionArgs *a, int position, int first, int count) {
    /* Short filters are padded with zeros on the old side. */
    vf weights[MAX_TAPS] = {0}, seen[MAX_TAPS] = {0};
    int skipped = MAX_TAPS - a->taps;
    for (int tap = 0; tap < a->taps; tap++) {
        for (int lane = 0; lane < count; lane++) weights[skipped + tap][lane] = a->weights[(first + lane) * a->taps + tap];
        if (position && tap) seen[skipped + tap] = load_floats(a->state + (tap - 1) * a->channels + first, count);
    }
    for (size_t token = 0; token < a->tokens; token++) {
        vf sum = {0}, x = load_floats(a->x + token * a->channels + first, count);
        UNROLL for (int tap = 0; tap < MAX_TAPS; tap++) {
            seen[tap] = tap + 1 < MAX_TAPS ? seen[tap + 1] : x;
            sum += seen[tap] * weights[tap];
        }
        store_floats(a->out + token * a->channels + first, silu(sum), count);
    }
    for (int tap = 1; tap < a->taps; tap++) store_floats(a->state + (tap - 1) * a->channels + first, seen[skipped + tap], count);
}

void convolution(Worker *w, const ConvolutionArgs *a) {
    FOR_TASKS(task, w, ceil_div(a->channels, TASK_CHANNELS))
        for (int first = task * TASK_CHANNELS; first < min_int(a->channels, (task + 1) * TASK_CHANNELS); first += LANES)
            convolve_some(a, w->position, first, min_int(LANES, a->channels - first));
}

INLINE float dot(const float *x, const float *y, int size) {
    vf sum = {0};
    for (int i = 0; i < size; i += LANES) sum += load_floats(x + i, size - i) * load_floats(y + i, size - i);
    return vsum(sum);
}

/* One token through some rows of a head's state. S q after the change follows from S q before it. */
static void absorb(const DeltaRuleArgs *a, size_t token, int head, int first, int end) {
    int size = a->size;
    size_t at = token * a->value_heads + head;
    const float *row = a->mixed + token * (2 * a->key_heads + a->value_heads) * size;
    const float *q = row + KEY_HEAD_OF(a, head) * size, *k = q + a->key_heads * size, *v = row + (2 * a->key_heads + head) * size;
    float q_factor = 1 / sqrtf((dot(q, q, size) + a->epsilon) * size), k_factor = 1 / sqrtf(dot(k, k, size) + a->epsilon);
    float step = a->alpha[at] + a->offsets[head], softplus = fmaxf(step, 0) + log1pf(expf(-fabsf(step)));
    float decay = expf(a->rates[head] * softplus), strength = 1 / (1 + expf(-a->beta[at])), overlap = dot(q, k, size);
    for (int j = first; j < end; j++) {
        float *s = a->state + ((size_t)head * size + j) * size;
        float change = (v[j] - dot(s, k, size) * decay * k_factor) * strength * k_factor;
        a->out[at * size + j] = (dot(s, q, size) * decay + change * overlap) * q_factor;
        for (int i = 0; i < size; i += LANES) {
            vf updated = load_floats(s + i, size - i) * decay + load_floats(k + i, size - i) * change;
            store_floats(s + i, updated, size - i);
        }
    }
}

void delta_rule(Worker *w, const DeltaRuleArgs *a) {
    int pieces = ceil_div(a->size, TASK_ROWS);
    FOR_TASKS(task, w, a->value_heads * pieces) {
        int head = task / pieces, first = task % pieces * TASK_ROWS, end = min_int(a->size, first + TASK_ROWS);
        if (w->position == 0) memset(a->state + ((size_t)head * a->size + first) * a->size, 0, (end - first) * a->size * sizeof(float));
        for (int token = 0; token < a->tokens; token++) absorb(a, token, head, first, end);
    }
}
