/* The gated delta net and Mamba-2. Tokens follow each other, so workers share out the state instead. */
#include <math.h>

#include "functions.h"
#include "indices.h"
#include "pool.h"

#define TASK_CHANNELS 128
#define TASK_ROWS 32 /* of a head's state, which then stay in L1 through all tokens */

/* The positions of one phase meet only each other. */
INLINE void convolve_some(const ConvolutionArgs *a, int position, int phase, int first, int count) {
    float *state = a->state + (size_t)phase * (a->taps - 1) * a->channels + first;
    vf bias = a->bias ? load_floats(a->bias + first, count) : splat(0);
    /* Short filters are padded with zeros on the old side. */
    vf weights[MAX_TAPS] = {0}, seen[MAX_TAPS] = {0};
    int skipped = MAX_TAPS - a->taps;
    for (int tap = 0; tap < a->taps; tap++) {
        for (int lane = 0; lane < count; lane++) weights[skipped + tap][lane] = a->weights[(first + lane) * a->taps + tap];
        if (position && tap) seen[skipped + tap] = load_floats(state + (tap - 1) * a->channels, count);
    }
    for (size_t token = first_in_phase(a, position, phase); token < a->tokens; token += a->dilation) {
        vf sum = bias, x = load_floats(a->x + token * a->x_stride + first, count);
        UNROLL for (int tap = 0; tap < MAX_TAPS; tap++) {
            seen[tap] = tap + 1 < MAX_TAPS ? seen[tap + 1] : x;
            sum += seen[tap] * weights[tap];
        }
        store_floats(a->out + token * a->channels + first, silu(sum), count);
    }
    for (int tap = 1; tap < a->taps; tap++) store_floats(state + (tap - 1) * a->channels, seen[skipped + tap], count);
}

void convolution(Worker *w, const ConvolutionArgs *a) {
    FOR_TASKS(task, w, ceil_div(a->channels, TASK_CHANNELS))
        for (int first = task * TASK_CHANNELS; first < min_int(a->channels, (task + 1) * TASK_CHANNELS); first += LANES)
            for (int phase = 0; phase < a->dilation; phase++) convolve_some(a, w->position, phase, first, min_int(LANES, a->channels - first));
}

INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/* One token through some rows of a head's state. S q after the change follows from S q before it. */
static void absorb(const DeltaRuleArgs *a, size_t token, int head, int first, int end) {
    int size = a->size;
    size_t at = token * a->value_heads + head;
    const float *row = a->mixed + token * (2 * a->key_heads + a->value_heads) * size;
    const float *q = row + KEY_HEAD_OF(a, head) * size, *k = q + a->key_heads * size, *v = row + (2 * a->key_heads + head) * size;
    float q_factor = 1 / sqrtf((dot_floats(q, q, size) + a->epsilon) * size), k_factor = 1 / sqrtf(dot_floats(k, k, size) + a->epsilon);
    float decay = expf(a->rates[head] * softplus(a->alpha[at] + a->offsets[head]));
    float strength = 1 / (1 + expf(-a->beta[at])), overlap = dot_floats(q, k, size);
    for (int j = first; j < end; j++) {
        float *s = a->state + ((size_t)head * size + j) * size;
        float change = (v[j] - dot_floats(s, k, size) * decay * k_factor) * strength * k_factor;
        a->out[at * size + j] = (dot_floats(s, q, size) * decay + change * overlap) * q_factor;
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

/* One token through some rows of a head's state. */
static void scan_rows(const SelectiveScanArgs *a, size_t token, int head, int first, int end) {
    int size = a->size;
    const float *x = a->mixed + token * (a->width + 2 * a->groups * size), *gates = a->gates + token * a->stride;
    const float *written = x + a->width + head / (a->heads / a->groups) * size, *read = written + a->groups * size;
    float step = softplus(a->steps[token * a->stride + head] + a->offsets[head]), decay = expf(a->rates[head] * step);
    float *out = a->out + token * a->width;
    for (int row = first; row < end; row++) {
        float *s = a->state + (size_t)row * size, change = x[row] * step;
        vf sum = {0};
        for (int i = 0; i < size; i += LANES) {
            vf updated = load_floats(s + i, size - i) * decay + load_floats(written + i, size - i) * change;
            store_floats(s + i, updated, size - i);
            sum += updated * load_floats(read + i, size - i);
        }
        out[row] = vsum(sum) + a->skips[head] * x[row];
    }
    for (int row = first; row < end; row += LANES)
        store_floats(out + row, load_floats(out + row, end - row) * silu(load_floats(gates + row, end - row)), end - row);
}

void selective_scan(Worker *w, const SelectiveScanArgs *a) {
    int rows = a->width / a->heads, pieces = ceil_div(rows, TASK_ROWS);
    FOR_TASKS(task, w, a->heads * pieces) {
        int head = task / pieces, first = head * rows + task % pieces * TASK_ROWS, end = min_int((head + 1) * rows, first + TASK_ROWS);
        if (w->position == 0) memset(a->state + (size_t)first * a->size, 0, (end - first) * a->size * sizeof(float));
        for (int token = 0; token < a->tokens; token++) scan_rows(a, token, head, first, end);
    }
}
