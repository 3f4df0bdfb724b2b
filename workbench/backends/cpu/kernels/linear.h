/* What the parts of the linear op share.
 *
 * Each part fills a tile: the products of up to TILE_ROWS weight rows with some tokens, stored as
 * tile[token][TILE_ROWS].
 */
#pragma once

#include "formats.h"
#include "pool.h"

#define TILE_ROWS 32
#define TILE_TOKENS 512
#define PREFETCH_BYTES 4096

/* 256 activations as x = scale * q. `sum` is the sum of each group's x, which a weight's min multiplies.
 * The arrays ending in 16 say the same per 16 numbers, for split formats. */
typedef struct {
    i32x8 q[SPAN_GROUPS];
    f32x8 scale, sum;
    f32x8 scale16[2], sum16[2];
} Quantised;

typedef struct {
    const Matrix *matrix;
    size_t first_row; /* counted through all experts */
    int rows, columns;
    const void *const *x; /* for each token: Quantised [spans], or float [columns] for a dense matrix */
    int tokens;
    float *out;
} Tile;

void group_slots(const LinearArgs *a);
void dense_tile(const Tile *t);
void matvec_tile(const Tile *t);
void matmul_tile(const Tile *t, void *scratch); /* uses half of SCRATCH_BYTES */

INLINE void prefetch_ahead(const void *p, int bytes) {
    UNROLL for (int at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)p + PREFETCH_BYTES + at, 0, 2);
}
