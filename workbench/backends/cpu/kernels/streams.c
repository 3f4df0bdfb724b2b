/* Hyper-connections: from several streams of the hidden state to one row, and back. */
#include <math.h>

#include "functions.h"
#include "pool.h"

#define TASK_FLOATS 256

void mix_streams(Worker *w, const MixStreamsArgs *a) {
    int pieces = ceil_div(a->width, TASK_FLOATS);
    FOR_TASKS(task, w, a->tokens * pieces) {
        size_t token = task / pieces;
        int first = task % pieces * TASK_FLOATS, end = min_int(a->width, first + TASK_FLOATS);
        for (int i = first; i < end; i += LANES) {
            vf sum = {0};
            for (int stream = 0; stream < a->streams; stream++) {
                size_t at = (token * a->streams + stream) * a->width + i;
                sum += load_floats(a->x + at, end - i) * logistic(load_floats(a->gates + at, end - i));
            }
            store_floats(a->out + token * a->width + i, sum / (float)a->streams, end - i);
        }
    }
}

static float stream_factor(const ToStreamsArgs *a, size_t token, int stream) {
    if (a->weights) return 2 / (1 + expf(-a->weights[token * a->stride + stream] / a->streams));
    if (!a->keys) return 1;
    size_t row = (token * a->streams + stream) * a->width;
    float score = dot_floats(a->keys + row, a->queries + row, a->width) / sqrtf(a->width);
    return score == 0 ? 0.5f : 1 / (1 + expf(-copysignf(sqrtf(fmaxf(fabsf(score), 1e-6f)), score)));
}

void to_streams(Worker *w, const ToStreamsArgs *a) {
    FOR_TASKS(task, w, a->tokens * a->streams) {
        size_t token = task / a->streams, row = (size_t)task * a->width;
        float factor = stream_factor(a, token, task % a->streams);
        const float *x = a->x + token * a->width;
        for (int i = 0; i < a->width; i++) a->out[row + i] = x[i] * factor + (a->residual ? a->residual[row + i] : 0);
    }
}
