/* Quantised weights times many tokens. Bound by arithmetic.
 *
 * A tile's rows are decoded once into a panel that has one row per vector lane. Four bytes of a token
 * are then broadcast against all rows at once, so no sum ever crosses lanes, and the inner loop is the
 * same for every format.
 */
#include "linear.h"

#define PANEL_SPANS 8
#define QUADS (SPAN / 4)
#define ROW_VECTORS 2
#ifdef HAVE_AVX512
#define TOKENS_AT_ONCE 6
#else
#define TOKENS_AT_ONCE 4
#endif

typedef struct {
    int32_t q[QUADS][TILE_ROWS];
    float scale[2 * SPAN_GROUPS][TILE_ROWS], min[2 * SPAN_GROUPS][TILE_ROWS];
} PanelSpan;

_Static_assert(PANEL_SPANS * sizeof(PanelSpan) <= SCRATCH_BYTES / 2, "the panel must fit");

INLINE void pack(Codec codec, const Tile *t, int first, int columns, PanelSpan *panel) {
    for (int row = 0; row < TILE_ROWS; row++) {
        /* Rows past the end repeat the last one; their results are never read. */
        size_t source = t->first_row + min_int(row, t->rows - 1);
        const uint8_t *p = (const uint8_t *)t->matrix->data + source * row_bytes(codec, t->columns);
        p += row_bytes(codec, first);
        for (int s = 0; s * SPAN < columns; s++, p += codec.span_bytes) {
            Span w = {0};
            prefetch_ahead(p, codec.span_bytes);
            codec.decode(p, min_int(SPAN, columns - s * SPAN) / GROUP, &w);
            for (int i = 0; i < QUADS; i++) panel[s].q[i][row] = w.q[i / 8][i % 8];
            for (int i = 0; i < (codec.is_split ? 2 : 1) * SPAN_GROUPS; i++) {
                panel[s].scale[i][row] = w.scale[i / 8][i % 8];
                panel[s].min[i][row] = w.min[i / 8][i % 8];
            }
        }
    }
}

/* A function for each format, as in matvec.c. */
#define X(format, codec)                                                                                          \
    static __attribute__((noinline)) void pack_##format(const Tile *t, int first, int columns, PanelSpan *panel) { \
        pack(codec, t, first, columns, panel);                                                                    \
    }
QUANTISED_FORMATS(X)
#undef X

#define FOR_OUTPUTS UNROLL for (int n = 0; n < tokens; n++) UNROLL for (int v = 0; v < ROW_VECTORS; v++)

/* Adds ROW_VECTORS * LANES rows from `row` times `tokens` tokens to `out`. A run shares one scale. */
INLINE void multiply_some(int is_split, int is_signed, int tokens, const PanelSpan *panel, int row, int columns,
                          const void *const *inputs, int span, float *out) {
    const int runs_per_span = (is_split ? 2 : 1) * SPAN_GROUPS, quads = QUADS / runs_per_span;
    vf sums[TOKENS_AT_ONCE][ROW_VECTORS];
    FOR_OUTPUTS sums[n][v] = LOAD(vf, out + n * TILE_ROWS + row + v * LANES);
    const Quantised *x[TOKENS_AT_ONCE];
    UNROLL for (int n = 0; n < tokens; n++) x[n] = inputs[n];
    for (; columns > 0; columns -= SPAN, panel++, span++)
        for (int run = 0; run < min_int(columns, SPAN) / (4 * quads); run++) {
            vi dots[TOKENS_AT_ONCE][ROW_VECTORS];
            FOR_OUTPUTS dots[n][v] = (vi){0};
            UNROLL for (int i = 0; i < quads; i++) FOR_OUTPUTS {
                vi w = LOAD(vi, &panel->q[run * quads + i][row + v * LANES]);
                dots[n][v] = dot_with_lane(is_signed, dots[n][v], w, (const int32_t *)x[n][span].q + run * quads, i);
                KEEP_IN_REGISTER(dots[n][v]);
            }
            FOR_OUTPUTS {
                const Quantised *own = x[n] + span;
                float scale = ((const float *)(is_split ? own->scale16 : &own->scale))[run];
                float sum = ((const float *)(is_split ? own->sum16 : &own->sum))[run];
                sums[n][v] += CONVERT(dots[n][v], vf) * (LOAD(vf, &panel->scale[run][row + v * LANES]) * scale);
                if (!is_signed) sums[n][v] -= LOAD(vf, &panel->min[run][row + v * LANES]) * sum;
            }
        }
    FOR_OUTPUTS STORE(out + n * TILE_ROWS + row + v * LANES, sums[n][v]);
}

INLINE void multiply_panel(int is_split, int is_signed, const Tile *t, const PanelSpan *panel, int first, int columns) {
    for (int token = 0; token < t->tokens;) {
        int full = token + TOKENS_AT_ONCE <= t->tokens;
        float *out = t->out + token * TILE_ROWS;
        for (int row = 0; row < t->rows; row += ROW_VECTORS * LANES)
            if (full) multiply_some(is_split, is_signed, TOKENS_AT_ONCE, panel, row, columns, t->x + token, first / SPAN, out);
            else multiply_some(is_split, is_signed, 1, panel, row, columns, t->x + token, first / SPAN, out);
        token += full ? TOKENS_AT_ONCE : 1;
    }
}

void matmul_tile(const Tile *t, void *scratch) {
    memset(t->out, 0, t->tokens * TILE_ROWS * sizeof(float));
    for (int first = 0; first < t->columns; first += PANEL_SPANS * SPAN) {
        int columns = min_int(PANEL_SPANS * SPAN, t->columns - first);
        Codec used = {0};
        switch (t->matrix->format) {
#define X(format, codec) case format: used = codec, pack_##format(t, first, columns, scratch); break;
            QUANTISED_FORMATS(X)
#undef X
        }
        if (used.is_split) multiply_panel(1, 0, t, scratch, first, columns);
        else if (used.is_signed) multiply_panel(0, 1, t, scratch, first, columns);
        else multiply_panel(0, 0, t, scratch, first, columns);
    }
}
