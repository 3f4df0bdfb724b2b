/* One decoder per weight format. Matvec, matmul and gather share them.
 *
 * A decoder unpacks a span: up to 8 groups of 32 weights, which is one K-quant block or 8 small blocks.
 * A weight is scale * q - min. Scale and min hold per group, or per 16 weights where `is_split`.
 */
#pragma once

#include "args.h"
#include "simd.h"

#define GROUP 32
#define SPAN_GROUPS 8
#define SPAN (GROUP * SPAN_GROUPS)

typedef struct {
    u32x8 q[SPAN_GROUPS];
    f32x8 scale[2], min[2]; /* the second of each only where `is_split`; zero for absent groups */
} Span;

typedef struct {
    void (*decode)(const uint8_t *p, int groups, Span *w);
    int span_bytes;
    int has_min, is_split, is_signed;
} Codec;

#define FOR_GROUPS(g) UNROLL for (int g = 0; g < SPAN_GROUPS; g++) if (g < groups)

/* The f16 that starts each of `groups` blocks. */
INLINE f32x8 block_halves(const uint8_t *p, int block_bytes, int groups) {
    u16x8 h = {0};
    FOR_GROUPS(g) h[g] = LOAD(uint16_t, p + g * block_bytes);
    return halves8(h);
}

INLINE f32x8 repeated_half(const uint8_t *p) { return halves8(LOAD(uint16_t, p) + (u16x8){0}); }

/* Q8_0: f16 scale, 32 signed bytes. */
INLINE void decode_q8_0(const uint8_t *p, int groups, Span *w) {
    w->scale[0] = block_halves(p, 34, groups);
    FOR_GROUPS(g) w->q[g] = LOAD(u32x8, p + 34 * g + 2);
#ifndef DOT_SATURATES
    FOR_GROUPS(g) w->q[g] ^= BYTES(0x80);
    w->min[0] = w->scale[0] * 128;
#endif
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

/* Q4_K and Q5_K: f16 scale, f16 min, 12 bytes of 6-bit factors, [32 bytes of fifth bits], 128 of nibbles.
 * Factors of groups 0-3 fill the low 6 bits of two words; those of groups 4-7 are a nibble of the third
 * word under the top 2 bits of the same two. */
INLINE void decode_k(const uint8_t *p, Span *w, int bits) {
    uint32_t scales = LOAD(uint32_t, p + 4), mins = LOAD(uint32_t, p + 8), rest = LOAD(uint32_t, p + 12);
    uint64_t late_scales = (rest & BYTES(0x0F)) | (scales >> 2 & BYTES(0x30));
    uint64_t late_mins = (rest >> 4 & BYTES(0x0F)) | (mins >> 2 & BYTES(0x30));
    w->scale[0] = repeated_half(p) * unsigned_bytes8((scales & BYTES(0x3F)) | late_scales << 32);
    w->min[0] = repeated_half(p + 2) * unsigned_bytes8((mins & BYTES(0x3F)) | late_mins << 32);
    UNROLL for (int g = 0; g < SPAN_GROUPS; g++) {
        w->q[g] = LOAD(u32x8, p + (bits == 5 ? 48 : 16) + g / 2 * 32) >> (g % 2 * 4) & BYTES(0x0F);
        if (bits == 5) {
            u32x8 fifth = LOAD(u32x8, p + 16);
            w->q[g] |= (g < 4 ? fifth << (4 - g) : fifth >> (g - 4)) & BYTES(0x10);
        }
    }
}
INLINE void decode_q4_k(const uint8_t *p, int groups, Span *w) { decode_k(p, w, 4); }
INLINE void decode_q5_k(const uint8_t *p, int groups, Span *w) { decode_k(p, w, 5); }

/* Q6_K: 128 bytes of nibbles, 64 of bit pairs, 16 signed factors, f16 scale. Weights centre on 32. */
INLINE void decode_q6_k(const uint8_t *p, int groups, Span *w) {
    UNROLL for (int half = 0; half < 2; half++) {
        w->scale[half] = repeated_half(p + 208) * signed_bytes8(p + 192 + 8 * half);
        w->min[half] = w->scale[half] * 32;
        u32x8 pairs = LOAD(u32x8, p + 128 + 32 * half);
        UNROLL for (int g = 0; g < 4; g++) {
            u32x8 low = LOAD(u32x8, p + 64 * half + g % 2 * 32) >> (g / 2 * 4) & BYTES(0x0F);
            w->q[4 * half + g] = low | ((g < 2 ? pairs << (4 - 2 * g) : pairs >> (2 * g - 4)) & BYTES(0x30));
        }
    }
}

#ifdef DOT_SATURATES
#define Q8_0_TRAITS .is_signed = 1
#else
#define Q8_0_TRAITS .has_min = 1
#endif

/* X(format, codec): kernels expand this into one inlined copy per format. */
#define QUANTISED_FORMATS(X)                                        \
    X(Q8_0, ((Codec){decode_q8_0, 8 * 34, Q8_0_TRAITS}))            \
    X(Q4_0, ((Codec){decode_q4_0, 8 * 18, .has_min = 1}))           \
    X(Q4_1, ((Codec){decode_q4_1, 8 * 20, .has_min = 1}))           \
    X(Q5_0, ((Codec){decode_q5_0, 8 * 22, .has_min = 1}))           \
    X(Q5_1, ((Codec){decode_q5_1, 8 * 24, .has_min = 1}))           \
    X(Q4_K, ((Codec){decode_q4_k, 144, .has_min = 1}))              \
    X(Q5_K, ((Codec){decode_q5_k, 176, .has_min = 1}))              \
    X(Q6_K, ((Codec){decode_q6_k, 210, .has_min = 1, .is_split = 1}))

INLINE size_t row_bytes(Codec codec, int columns) { return (size_t)columns * codec.span_bytes / SPAN; }

/* Dense formats: `count` weights, LANES at most, from index `at`. */
INLINE int is_dense(int format) { return format == F32 || format == F16 || format == BF16; }

INLINE vf load_dense(int format, const void *data, size_t at, int count) {
    if (format == F32) return load_floats((const float *)data + at, count);
    vh words = load_words((const uint16_t *)data + at, count);
    return format == F16 ? halves(words) : brain_floats(words);
}
