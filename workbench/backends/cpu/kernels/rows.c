/* Kernels that pass once over their rows: gathers and RMS norm. */
#include <math.h>

#include "formats.h"
#include "functions.h"
#include "indices.h"
#include "pool.h"

#define TASK_FLOATS 4096

INLINE void gather_row(Codec codec, const uint8_t *table, int row, int columns, float *out) {
    const uint8_t *p = table + row * row_bytes(codec, columns);
    for (int at = 0; at < columns; at += SPAN, p += codec.span_bytes) {
        Span w = {0};
        int count = min_int(SPAN, columns - at);
        codec.decode(p, count / GROUP, &w);
        const uint8_t *q = (const uint8_t *)w.q;
        for (int run = 0; run < count / 16; run++) {
            int factor = codec.is_split ? run : run / 2;
            float scale = w.scale[factor / 8][factor % 8], min = w.min[factor / 8][factor % 8];
            for (int i = 16 * run; i < 16 * run + 16; i++)
                out[at + i] = scale * (codec.is_signed ? (int8_t)q[i] : q[i]) - min;
        }
    }
}

void gather(Worker *w, const GatherArgs *a) {
    for (int token = w->index; token < a->tokens; token += w->count) {
        float *out = a->out + (size_t)token * a->columns;
        int row = a->ids[token];
        switch (a->format) {
#define X(format, codec) case format: gather_row(codec, a->table, row, a->columns, out); break;
            QUANTISED_FORMATS(X)
#undef X
        default:
            for (int i = 0, left = a->columns; left > 0; i += LANES, left -= LANES)
                store_floats(out + i, load_dense(a->format, a->table, (size_t)row * a->columns + i, left), left);
        }
    }
}

void ngrams(Worker *w, const NgramArgs *a) {
    FOR_SHARE(i, w, a->tokens * a->heads) ((int *)a->rows.ids)[i] = ngram_row(a, w->position, i / a->heads, i % a->heads);
    barrier(w);
    if (w->index == 0) keep_last_tokens(a, w->position);
    gather(w, &a->rows);
}

float inverse_rms(const float *x, int size, float epsilon) {
    vf squares = {0};
    for (int i = 0; i < size; i += LANES) {
        vf v = load_floats(x + i, size - i);
        squares += v * v;
    }
    return 1 / sqrtf(vsum(squares) / size + epsilon);
}

static void norm_row(const RowArgs *a, size_t row) {
    const float *x = a->x + row * a->size, *weight = a->weight + row % a->groups * a->size;
    float scale = inverse_rms(x, a->size, a->epsilon), *out = a->out + row * a->size;
    for (int i = 0; i < a->size; i++) out[i] = x[i] * scale * weight[i];
    for (int i = 0, left = a->size; left > 0 && (a->gate || a->residual || a->factor != 1); i += LANES, left -= LANES) {
        vf y = load_floats(out + i, left);
        if (a->gate) {
            vf gate = load_floats(a->gate + row * a->size + i, left);
            y *= a->sigmoid ? logistic(gate) : silu(gate);
        }
        if (a->residual) y += load_floats(a->residual + row * a->size + i, left);
        store_floats(out + i, y * a->factor, left);
    }
}

void rms_norm(Worker *w, const RowArgs *a) {
    int step = ceil_div(TASK_FLOATS, a->size);
    FOR_TASKS(task, w, ceil_div(a->rows, step))
        for (int row = task * step; row < min_int(a->rows, (task + 1) * step); row++) norm_row(a, row);
}

void read_memory(Worker *w, const ReadArgs *a) {
    enum { TASK_KIB = 64, AHEAD = 4096 };
    vi seen = {0};
    FOR_TASKS(task, w, ceil_div(a->kibibytes, TASK_KIB)) {
        const char *p = (const char *)a->data + (size_t)task * TASK_KIB * 1024;
        const char *end = p + min_int(TASK_KIB, a->kibibytes - task * TASK_KIB) * 1024;
        for (; p < end; p += 64) {
            __builtin_prefetch(p + AHEAD, 0, 2);
            seen ^= LOAD(vi, p);
        }
    }
    if (vsum((vf)seen) == 1.0f) *a->sink = 1;
}
