/* One decoder per weight format. Matvec, matmul and gather share them. span.h says what a decoder does. */
#pragma once

#include "args.h"
#include "iq_formats.h"
#include "k_formats.h"

#ifdef HAVE_WIDE_DECODERS
#include "wide_formats.h"
#define WIDEST(name) .is_wide = 1, .decode = decode_wide_##name
#else
#define WIDEST(name) decode_##name
#endif

/* Q8_0: f16 scale, 32 signed bytes. */
INLINE void decode_q8_0(const uint8_t *p, int groups, Span *w) {
    w->scale[0] = block_halves(p, 34, groups);
    FOR_GROUPS(g) w->q[g] = raise_signed(LOAD(u32x8, p + 34 * g + 2));
    centre_signed(w);
}

/* Q4_0, Q4_1, Q5_0, Q5_1: f16 scale, [f16 offset], [32 fifth bits], 16 bytes of nibbles. */
INLINE void decode_small(const uint8_t *p, int groups, Span *w, int bits, int has_offset) {
    int fifth_at = has_offset ? 4 : 2, nibbles_at = fifth_at + (bits == 5 ? 4 : 0), bytes = nibbles_at + 16;
    w->scale[0] = block_halves(p, bytes, groups);
    w->min[0] = has_offset ? -block_halves(p + 2, bytes, groups) : w->scale[0] * (float)(1 << (bits - 1));
    FOR_GROUPS(g) {
        w->q[g] = nibbles(p + bytes * g + nibbles_at);
        if (bits == 5) w->q[g] |= fifth_bits(LOAD(uint32_t, p + bytes * g + fifth_at));
    }
}
INLINE void decode_q4_0(const uint8_t *p, int groups, Span *w) { decode_small(p, groups, w, 4, 0); }
INLINE void decode_q4_1(const uint8_t *p, int groups, Span *w) { decode_small(p, groups, w, 4, 1); }
INLINE void decode_q5_0(const uint8_t *p, int groups, Span *w) { decode_small(p, groups, w, 5, 0); }
INLINE void decode_q5_1(const uint8_t *p, int groups, Span *w) { decode_small(p, groups, w, 5, 1); }

/* Q2_0: f16 scale, 64 bit pairs that stand for -1, 0, 1 and 2. */
INLINE void decode_q2_0(const uint8_t *p, int groups, Span *w) {
    w->scale[0] = w->min[0] = shared_halves(p, 18, 2, groups);
    FOR_GROUPS(g) w->q[g] = pairs_as_bytes(p + g / 2 * 18 + 2 + g % 2 * 8);
}

/* Q1_0: f16 scale, 128 bits that stand for -1 and 1. */
INLINE void decode_q1_0(const uint8_t *p, int groups, Span *w) {
    w->min[0] = shared_halves(p, 18, 4, groups);
    w->scale[0] = w->min[0] * 2;
    FOR_GROUPS(g) w->q[g] = bits_as_bytes(LOAD(uint32_t, p + g / 4 * 18 + 2 + g % 4 * 4));
}

/* X(format, codec): kernels expand this into one inlined copy per format. */
#define QUANTISED_FORMATS(X)                                                               \
    X(Q8_0, ((Codec){decode_q8_0, 8 * 34, SIGNED_BYTES, .is_small = 1}))                   \
    X(Q4_0, ((Codec){decode_q4_0, 8 * 18, .has_min = 1, .is_small = 1}))                   \
    X(Q4_1, ((Codec){decode_q4_1, 8 * 20, .has_min = 1, .is_small = 1}))                   \
    X(Q5_0, ((Codec){decode_q5_0, 8 * 22, .has_min = 1, .is_small = 1}))                   \
    X(Q5_1, ((Codec){decode_q5_1, 8 * 24, .has_min = 1, .is_small = 1}))                   \
    X(Q2_K, ((Codec){decode_q2_k, 84, .has_min = 1, .is_split = 1}))                       \
    X(Q3_K, ((Codec){decode_q3_k, 110, .has_min = 1, .is_split = 1}))                      \
    X(Q4_K, ((Codec){decode_q4_k, 144, .has_min = 1}))                                     \
    X(Q5_K, ((Codec){decode_q5_k, 176, .has_min = 1}))                                     \
    X(Q6_K, ((Codec){decode_q6_k, 210, .has_min = 1, .is_split = 1}))                      \
    X(Q8_K, ((Codec){decode_q8_k, 292, SIGNED_BYTES}))                                     \
    X(IQ4_NL, ((Codec){decode_iq4_nl, 8 * 18, SIGNED_BYTES, .is_small = 1}))               \
    X(IQ4_XS, ((Codec){decode_iq4_xs, 136, SIGNED_BYTES}))                                 \
    X(MXFP4, ((Codec){decode_mxfp4, 8 * 17, .has_min = 1, .is_small = 1}))                 \
    X(IQ3_XXS, ((Codec){WIDEST(iq3_xxs), 98, .has_min = 1}))                               \
    X(IQ3_S, ((Codec){WIDEST(iq3_s), 110, .has_min = 1}))                                  \
    X(IQ2_XXS, ((Codec){WIDEST(iq2_xxs), 66, .has_min = 1}))                               \
    X(IQ2_XS, ((Codec){WIDEST(iq2_xs), 74, .has_min = 1, .is_split = 1}))                  \
    X(IQ2_S, ((Codec){WIDEST(iq2_s), 82, .has_min = 1, .is_split = 1}))                    \
    X(IQ1_S, ((Codec){decode_iq1_s, 50, .has_min = 1}))                                    \
    X(IQ1_M, ((Codec){decode_iq1_m, 56, .has_min = 1, .is_split = 1}))                     \
    X(NVFP4, ((Codec){WIDEST(nvfp4), 4 * 36, .has_min = 1, .is_split = 1, .is_small = 1})) \
    X(Q2_0, ((Codec){WIDEST(q2_0), 4 * 18, .has_min = 1, .is_small = 1}))                  \
    X(Q1_0, ((Codec){WIDEST(q1_0), 2 * 18, .has_min = 1, .is_small = 1}))

INLINE size_t row_bytes(Codec codec, int columns) { return (size_t)columns * codec.span_bytes / SPAN; }

/* Dense formats: `count` weights, LANES at most, from index `at`. */
INLINE int is_dense(int format) { return format == F32 || format == F16 || format == BF16 || format == F8_E4M3; }

INLINE vf load_dense(int format, const void *data, size_t at, int count) {
    if (format == F32) return load_floats((const float *)data + at, count);
    if (format == F8_E4M3) return halves(e4m3_as_halves(load_bytes((const int8_t *)data + at, count))) * E4M3_AS_HALF;
    vh words = load_words((const uint16_t *)data + at, count);
    return format == F16 ? halves(words) : brain_floats(words);
}
