/* Quantised weights times a few tokens. Bound by memory: rows are read in the order they lie in the
 * file, with software prefetch running ahead across rows and tiles. */
#include "linear.h"

#ifdef HAVE_AVX512
#include "k_dots.h"
#endif

#ifdef HAVE_NEON
typedef vf Sum;

/* A run shares one scale. Adding pairs leaves each of four runs in a lane of its own, in the order of their scales. */
INLINE void add_span(Codec codec, const uint8_t *p, int groups, const Quantised *x, Sum sums[3]) {
    const int run_vectors = codec.is_split ? 1 : 2;
    const vf *x_scale = (const vf *)(codec.is_split ? x->scale16 : &x->scale);
    const vf *x_sum = (const vf *)(codec.is_split ? x->sum16 : &x->sum);
    Span w = {0};
    prefetch_ahead(p, codec.span_bytes);
    codec.decode(p, groups, &w);
    UNROLL for (int four = 0; four < 4 / run_vectors; four++) {
        vi dots[4] = {0};
        UNROLL for (int i = 0; i < 4 * run_vectors; i++) {
            int at = four * 4 * run_vectors + i, run = i / run_vectors;
            if (at / 2 < groups) dots[run] = dot4(dots[run], HALF(int8x16_t, w.q[at / 2], at % 2), ((const int8x16_t *)x->q)[at]);
        }
        vi totals = vpaddq_s32(vpaddq_s32(dots[0], dots[1]), vpaddq_s32(dots[2], dots[3]));
        sums[four % 2] += CONVERT(totals, vf) * (((vf *)w.scale)[four] * x_scale[four]);
        if (codec.has_min) sums[2] += ((vf *)w.min)[four] * x_sum[four];
    }
}

INLINE float total(Sum sum) { return vsum(sum); }
#else
typedef f32x8 Sum;

/* Lanes 0-3 hold the first 16 weights of a group, lanes 4-7 the rest. */
INLINE f32x8 split_scales(f32x8 s, int group) {
    switch (group % 4) {
    case 0: return SHUFFLE8(s, s, 0, 0, 0, 0, 1, 1, 1, 1);
    case 1: return SHUFFLE8(s, s, 2, 2, 2, 2, 3, 3, 3, 3);
    case 2: return SHUFFLE8(s, s, 4, 4, 4, 4, 5, 5, 5, 5);
    default: return SHUFFLE8(s, s, 6, 6, 6, 6, 7, 7, 7, 7);
    }
}

INLINE void add_span(Codec codec, const uint8_t *p, int groups, const Quantised *x, Sum sums[3]) {
    Span w = {0};
    prefetch_ahead(p, codec.span_bytes);
    codec.decode(p, groups, &w);
    f32x8 scale[2] = {w.scale[0] * (codec.is_split ? x->scale16[0] : x->scale), w.scale[1] * x->scale16[1]};
    if (!codec.is_split) KEEP_IN_MEMORY(scale[0]);
    FOR_GROUPS(g) {
        f32x8 dots = CONVERT(dot8_as(codec.is_signed, (i32x8){0}, w.q[g], x->q[g]), f32x8);
        sums[g % 2] += codec.is_split ? dots * split_scales(scale[g / 4], g) : dots * ((float *)scale)[g];
    }
    if (codec.has_min)
        sums[2] += codec.is_split ? w.min[0] * x->sum16[0] + w.min[1] * x->sum16[1] : w.min[0] * x->sum;
}

INLINE float total(Sum sum) { return sum8(sum); }
#endif

/* Calls `add` for each span of a row. */
#define ADD_SPANS(add, codec, p, columns, x, sums) ({                                                 \
    int whole_ = (columns) / SPAN, tail_ = (columns) % SPAN / GROUP;                                  \
    for (int s_ = 0; s_ < whole_; s_++, p += codec.span_bytes) add(codec, p, SPAN_GROUPS, x + s_, sums); \
    if (codec.is_small && tail_) add(codec, p, tail_, x + whole_, sums); })

#ifdef HAVE_WIDE_DECODERS
/* Two groups to a vector. All these formats have a min. */
INLINE void add_wide_span(Codec codec, const uint8_t *p, int groups, const Quantised *x, vf sums[3]) {
    const vi quarter = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    Span w = {0};
    prefetch_ahead(p, codec.span_bytes);
    codec.decode(p, groups, &w);
    vf scales = codec.is_split ? w.scales * LOAD(vf, x->scale16) : (vf)_mm512_castps256_ps512(w.scale[0] * x->scale);
    FOR_PAIRS(i) {
        vi run = quarter + 4 * i, dots = dot_as(0, (vi){0}, w.pairs[i], LOAD(vi, x->q + 2 * i));
        sums[i % 2] += CONVERT(dots, vf) * _mm512_permutexvar_ps((__m512i)(codec.is_split ? run : run / 2), scales);
    }
    sums[2] += codec.is_split ? w.mins * LOAD(vf, x->sum16) : (vf)_mm512_zextps256_ps512(w.min[0] * x->sum);
}
#endif

INLINE float dot_spans(Codec codec, const uint8_t *p, int columns, const Quantised *x) {
#ifdef HAVE_WIDE_DECODERS
    if (codec.is_wide) {
        vf sums[3] = {0};
        ADD_SPANS(add_wide_span, codec, p, columns, x, sums);
        return vsum(sums[0] + sums[1] - sums[2]);
    }
#endif
    Sum sums[3] = {0};
    ADD_SPANS(add_span, codec, p, columns, x, sums);
    return total(sums[0] + sums[1] - sums[2]);
}

INLINE void matvec(Codec codec, const Tile *t) {
    size_t stride = row_bytes(codec, t->columns);
    int columns = t->columns;
    for (int token = 0; token < t->tokens; token++) {
        const Quantised *x = t->x[token];
        for (int row = 0; row < t->rows; row++) {
            const uint8_t *p = (const uint8_t *)t->matrix->data + (t->first_row + row) * stride;
            t->out[token * TILE_ROWS + row] = dot_spans(codec, p, columns, x);
        }
    }
}

/* A function for each format: all of them in one would take several times as long to compile. */
#define X(format, codec) static __attribute__((noinline)) void matvec_##format(const Tile *t) { matvec(codec, t); }
QUANTISED_FORMATS(X)
#undef X

void matvec_tile(const Tile *t) {
#ifdef HAVE_AVX512
    if (k_matvec(t)) return;
#endif
    switch (t->matrix->format) {
#define X(format, codec) case format: matvec_##format(t); break;
        QUANTISED_FORMATS(X)
#undef X
    }
}
