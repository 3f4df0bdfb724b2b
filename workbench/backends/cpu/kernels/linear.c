/* The linear op. First all workers bring the activations into the form the matrices need; after a
 * barrier each takes tiles of rows, and applies bias, gate and residual as it writes them out. */
#include "linear.h"

#include <math.h>

#include "functions.h"

#define MATMUL_FROM_TOKENS 5 /* below this, repacking the weights costs more than it saves */
#define SPANS_PER_TASK 8
#define SHORT_TILE (TILE_ROWS / 2) /* rows for one token, so that workers finish closer together */

/* The norm's scalar factor goes into the scales; it does not change the bytes. */
static void quantise(const float *x, const float *norm, float factor, int groups, Quantised *out) {
    enum { VECTORS = GROUP / LANES };
    f32x8 scale = {0}, half_sums[2 * SPAN_GROUPS] = {0};
    for (int g = 0; g < groups; g++) {
        vf v[VECTORS], size = {0};
        UNROLL for (int i = 0; i < VECTORS; i++) {
            v[i] = LOAD(vf, x + g * GROUP + i * LANES);
            if (norm) v[i] *= LOAD(vf, norm + g * GROUP + i * LANES);
            size = vmax(size, (vf)((vi)v[i] & 0x7FFFFFFF));
        }
        float top = largest(size), inverse = top > 1e-30f ? 127 / top : 0;
        scale[g] = top * (factor / 127);
        UNROLL for (int i = 0; i < VECTORS; i++) {
            vf shifted = v[i] * inverse + ROUNDER;
            store_bytes((int8_t *)&out->q[g] + i * LANES, (vi)shifted - (vi)splat(ROUNDER));
            half_sums[2 * g + i * LANES / 16] += fold8(shifted - ROUNDER);
        }
    }
    out->scale = scale;
    out->scale16[0] = SHUFFLE8(scale, scale, 0, 0, 1, 1, 2, 2, 3, 3);
    out->scale16[1] = SHUFFLE8(scale, scale, 4, 4, 5, 5, 6, 6, 7, 7);
    f32x8 a = out->sum16[0] = out->scale16[0] * sum_each(half_sums);
    f32x8 b = out->sum16[1] = out->scale16[1] * sum_each(half_sums + 8);
    out->sum = SHUFFLE8(a, b, 0, 2, 4, 6, 8, 10, 12, 14) + SHUFFLE8(a, b, 1, 3, 5, 7, 9, 11, 13, 15);
}

static void prepare_input(Worker *w, const LinearArgs *a, int dense) {
    int spans = ceil_div(a->columns, SPAN), pieces = ceil_div(spans, SPANS_PER_TASK), known = -1;
    float factor = 1;
    FOR_TASKS(task, w, a->tokens * pieces) {
        int token = task / pieces, first = task % pieces * SPANS_PER_TASK * SPAN;
        int end = min_int(a->columns, first + SPANS_PER_TASK * SPAN);
        const float *x = a->x + (size_t)token * a->x_stride;
        if (a->norm && token != known) factor = inverse_rms(x, a->columns, a->epsilon);
        known = token;
        if (dense) {
            float *out = (float *)a->workspace + (size_t)token * a->columns;
            for (int i = first; i < end; i++) out[i] = x[i] * factor * a->norm[i];
            continue;
        }
        for (int at = first; at < end; at += SPAN)
            quantise(x + at, a->norm ? a->norm + at : NULL, factor, min_int(SPAN, end - at) / GROUP,
                     (Quantised *)a->workspace + (size_t)token * spans + at / SPAN);
    }
}

static void multiply(Worker *w, const Tile *t) {
    if (is_dense(t->matrix->format)) dense_tile(t);
    else if (t->tokens < MATMUL_FROM_TOKENS) matvec_tile(t);
    else matmul_tile(t, (char *)w->scratch + SCRATCH_BYTES / 2);
}

INLINE vf biased(const Tile *t, int token, int row) {
    vf y = load_floats(t->out + token * TILE_ROWS + row, t->rows - row);
    return t->matrix->bias ? y + load_floats(t->matrix->bias + t->first_row + row, t->rows - row) : y;
}

static void write_out(const LinearArgs *a, const Tile *t, const Tile *up, const int *slots, int first_row) {
    for (int token = 0; token < t->tokens; token++)
        for (int row = 0; row < t->rows; row += LANES) {
            size_t at = (size_t)slots[token] * t->matrix->rows + first_row + row;
            vf y = biased(t, token, row);
            if (a->gated) y = apply_map(a->gated, y, biased(up, token, row));
            if (a->residual) y += load_floats(a->residual + at, t->rows - row);
            store_floats(t->matrix->out + at, y, t->rows - row);
        }
}

/* Without experts, a group is just the next TILE_TOKENS tokens. */
static SlotGroup slot_group(const LinearArgs *a, int index) {
    if (a->routing.ids) return a->routing.groups[1 + index];
    return (SlotGroup){0, index * TILE_TOKENS, min_int(TILE_TOKENS, a->slots - index * TILE_TOKENS)};
}

/* The matrix as its tiles see it: where each expert is a tensor of its own, just that expert's. */
static Matrix matrix_of(const LinearArgs *a, Matrix m, int expert) {
    const Routing *r = &a->routing;
    if (!r->home_bytes) return m;
    m.data = (const char *)m.data + (size_t)r->homes[expert] * r->home_bytes;
    if (m.bias) m.bias += FIRST_ROW(a, (size_t)m.rows, expert, 0);
    return m;
}

/* One tile of rows of the matrices, for a group's slots and their inputs. */
static void run_tile(Worker *w, const LinearArgs *a, int index, int step, SlotGroup group, const int *slots, const void *const *inputs) {
    const Matrix *m = a->matrices;
    for (; index >= ceil_div(m->rows, step); m++) index -= ceil_div(m->rows, step);
    Matrix first = matrix_of(a, *m, group.expert), second;
    size_t first_row = FIRST_ROW(a, (size_t)m->rows, a->routing.home_bytes ? 0 : group.expert, 0) + index * step;
    Tile tile = {&first, first_row, min_int(step, m->rows - index * step), a->columns, inputs, group.count, w->scratch};
    Tile up = tile;
    multiply(w, &tile);
    if (a->gated) {
        second = matrix_of(a, m[1], group.expert);
        up.first_row += FIRST_ROW(a, m->rows, 0, 1);
        up.matrix = &second;
        up.out += TILE_TOKENS * TILE_ROWS;
        multiply(w, &up);
    }
    write_out(a, &tile, &up, slots, index * step);
}

static int count_tiles(const LinearArgs *a, int step) {
    int tiles = 0;
    for (int m = 0; m < (a->gated ? 1 : a->count); m++) tiles += ceil_div(a->matrices[m].rows, step);
    return tiles;
}

static size_t quantised_row_bytes(int format, int columns) {
    switch (format) {
#define X(name, codec) case name: return row_bytes(codec, columns);
        QUANTISED_FORMATS(X)
#undef X
    }
    return 0;
}

/* A tile prefetches only what lies PREFETCH_BYTES ahead. These arrive while its input is being quantised. */
static void request_first_rows(const LinearArgs *a, int expert, int row) {
    for (const Matrix *m = a->matrices; m < a->matrices + 1 + !!a->gated && !a->routing.home_bytes && row < m->rows; m++) {
        size_t first = FIRST_ROW(a, (size_t)m->rows, expert, m > a->matrices) + row;
        const char *start = (const char *)m->data + first * quantised_row_bytes(m->format, a->columns);
        prefetch_ahead(start - PREFETCH_BYTES, PREFETCH_BYTES / 2);
    }
}

/* One token's experts take some tens of microseconds, so each worker quantises what it needs for itself, and is spared
 * a barrier. Of a cache's misses, a worker takes the same rows of each, which it may have prefetched. */
static void one_tokens_experts(Worker *w, const LinearArgs *a) {
    const Routing *r = &a->routing;
    int slots[MAX_EXPERTS], count = 0, tiles = count_tiles(a, SHORT_TILE), spans = ceil_div(a->columns, SPAN);
    char is_met[MAX_EXPERTS], is_quantised[MAX_EXPERTS];
    for (int slot = 0; slot < a->slots; slot++) {
        is_met[slot] = is_quantised[slot] = 0;
        if (!r->homes || r->homes[EXPERT_OF(r, slot)] >= 0) slots[count++] = slot;
    }
    FOR_TASKS(task, w, count * tiles) {
        int slot = slots[r->homes ? task % count : task / tiles], tile = r->homes ? task / count : task % tiles;
        int row = slot / (a->slots / a->tokens);
        const float *x = a->x + (size_t)row * a->x_stride;
        const void *input = x;
        if (!is_dense(a->matrices[0].format)) {
            Quantised *own = (Quantised *)((char *)w->scratch + SCRATCH_BYTES / 4) + row * spans;
            if (!is_met[slot]) request_first_rows(a, EXPERT_OF(r, slot), tile * SHORT_TILE);
            for (int at = 0; !is_quantised[row] && at < a->columns; at += SPAN)
                quantise(x + at, NULL, 1, min_int(SPAN, a->columns - at) / GROUP, own + at / SPAN);
            is_met[slot] = is_quantised[row] = 1;
            input = own;
        }
        run_tile(w, a, tile, SHORT_TILE, (SlotGroup){EXPERT_OF(r, slot), 0, 1}, &slot, &input);
    }
}

void linear(Worker *w, const LinearArgs *a) {
    _Static_assert(2 * TILE_TOKENS * TILE_ROWS * sizeof(float) <= SCRATCH_BYTES / 4, "two tiles must fit");
    int dense = is_dense(a->matrices[0].format), prepared = !dense || a->norm, routed = a->routing.ids != NULL;
    int fits_scratch = (size_t)a->tokens * ceil_div(a->columns, SPAN) * sizeof(Quantised) <= SCRATCH_BYTES / 4 && a->slots <= MAX_EXPERTS;
    if (routed && a->slots == a->routing.used && !a->norm && fits_scratch) return one_tokens_experts(w, a);
    if (routed && w->index == w->count - 1) group_slots(a);
    if (prepared) prepare_input(w, a, dense);
    if (prepared || routed) barrier(w);
    const char *x = prepared ? a->workspace : (const void *)a->x;
    size_t stride = !dense ? ceil_div(a->columns, SPAN) * sizeof(Quantised) : (prepared ? a->columns : a->x_stride) * sizeof(float);

    int step = a->slots == 1 ? SHORT_TILE : TILE_ROWS, tiles = count_tiles(a, step), known = -1, slots[TILE_TOKENS];
    const void *inputs[TILE_TOKENS];
    FOR_TASKS(task, w, tiles * (routed ? a->routing.groups[0].count : ceil_div(a->slots, TILE_TOKENS))) {
        SlotGroup group = slot_group(a, task / tiles);
        for (int n = 0; known != task / tiles && n < group.count; n++) {
            slots[n] = routed ? a->routing.order[group.first + n] : group.first + n;
            inputs[n] = x + slots[n] / (a->slots / a->tokens) * stride;
        }
        known = task / tiles;
        run_tile(w, a, task % tiles, step, group, slots, inputs);
    }
}
