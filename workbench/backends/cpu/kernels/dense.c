/* F32, F16, BF16 and F8_E4M3 weights times float32 activations. Weights are widened as they are loaded. */
#include "linear.h"

#define ROWS_AT_ONCE (REGISTERS / 8)
#define TOKENS_AT_ONCE 4

/* One row at a time, so that memory is read as a single stream. */
INLINE float dot_row(int format, const void *data, size_t start, const float *x, int columns) {
    int size = format == F32 ? 4 : format == F8_E4M3 ? 1 : 2, i = 0;
    vf sums[4] = {0};
    for (; i + 4 * LANES <= columns; i += 4 * LANES) {
        prefetch_ahead((const char *)data + (start + i) * size, 4 * LANES * size);
        UNROLL for (int v = 0; v < 4; v++)
            sums[v] += load_dense(format, data, start + i + v * LANES, LANES) * LOAD(vf, x + i + v * LANES);
    }
    for (; i < columns; i += LANES)
        sums[0] += load_dense(format, data, start + i, columns - i) * load_floats(x + i, columns - i);
    return vsum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE void add_products(int format, const Tile *t, const size_t *starts, const void *const *x, int at, int count,
                         vf sums[TOKENS_AT_ONCE][ROWS_AT_ONCE]) {
    vf w[ROWS_AT_ONCE];
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) w[r] = load_dense(format, t->matrix->data, starts[r] + at, count);
    UNROLL for (int n = 0; n < TOKENS_AT_ONCE; n++) {
        vf v = load_floats((const float *)x[n] + at, count);
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) sums[n][r] += w[r] * v;
    }
}

INLINE void dot_block(int format, const Tile *t, int token, int row) {
    const void *const *x = t->x + token;
    size_t starts[ROWS_AT_ONCE];
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++)
        starts[r] = (size_t)(t->first_row + min_int(row + r, t->rows - 1)) * t->columns;
    vf sums[TOKENS_AT_ONCE][ROWS_AT_ONCE] = {0};
    int at = 0;
    for (; at + LANES <= t->columns; at += LANES) add_products(format, t, starts, x, at, LANES, sums);
    if (at < t->columns) add_products(format, t, starts, x, at, t->columns - at, sums);
    UNROLL for (int n = 0; n < TOKENS_AT_ONCE; n++) UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++)
        t->out[(token + n) * TILE_ROWS + row + r] = vsum(sums[n][r]);
}

INLINE void dense(int format, const Tile *t) {
    int token = 0;
    for (; token + TOKENS_AT_ONCE <= t->tokens; token += TOKENS_AT_ONCE)
        for (int row = 0; row < t->rows; row += ROWS_AT_ONCE) dot_block(format, t, token, row);
    for (; token < t->tokens; token++)
        for (int row = 0; row < t->rows; row++)
            t->out[token * TILE_ROWS + row] = dot_row(format, t->matrix->data, (size_t)(t->first_row + row) * t->columns,
                                                      t->x[token], t->columns);
}

void dense_tile(const Tile *t) {
    if (t->matrix->format == F32) dense(F32, t);
    else if (t->matrix->format == F16) dense(F16, t);
    else if (t->matrix->format == BF16) dense(BF16, t);
    else dense(F8_E4M3, t);
}
