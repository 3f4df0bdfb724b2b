/* What a decoder makes of a format's bytes.
 *
 * A decoder unpacks a span: up to 8 groups of 32 weights, which is one K or IQ block or 2 to 8 small blocks.
 * A weight is scale * q - min. Scale and min hold per group, or per 16 weights where `is_split`.
 */
#pragma once

#include "unpack.h"

#define GROUP 32
#define SPAN_GROUPS 8
#define SPAN (GROUP * SPAN_GROUPS)

#if defined(HAVE_AVX512) && defined(__AVX512VBMI__) && defined(__GFNI__) && defined(__BMI2__)
#define HAVE_WIDE_DECODERS 1
#endif

/* The second scale and min count only where `is_split`. They are zero for absent groups. */
typedef struct {
#ifdef HAVE_WIDE_DECODERS /* those write the same bytes as whole vectors */
    union { u32x8 q[SPAN_GROUPS]; vi pairs[SPAN_GROUPS / 2]; };
    union { f32x8 scale[2]; vf scales; };
    union { f32x8 min[2]; vf mins; };
#else
    u32x8 q[SPAN_GROUPS];
    f32x8 scale[2], min[2];
#endif
} Span;

typedef struct {
    void (*decode)(const uint8_t *p, int groups, Span *w);
    int span_bytes;
    int has_min, is_split, is_signed, is_wide;
    int is_small; /* blocks are shorter than spans, so a row may end inside one; other decoders ignore `groups` */
} Codec;

#define FOR_ALL_GROUPS(g) UNROLL for (int g = 0; g < SPAN_GROUPS; g++)
#define FOR_GROUPS(g) FOR_ALL_GROUPS(g) if (g < groups)
#define FOR_ALL_PAIRS(i) UNROLL for (int i = 0; i < SPAN_GROUPS / 2; i++)
#define FOR_PAIRS(i) FOR_ALL_PAIRS(i) if (2 * i < groups)

/* The f16 that starts each of `groups` blocks. */
INLINE f32x8 block_halves(const uint8_t *p, int block_bytes, int groups) {
    u16x8 h = {0};
    FOR_GROUPS(g) h[g] = LOAD(uint16_t, p + g * block_bytes);
    return halves8(h);
}

/* The same for blocks of 2 or 4 groups: each group's. */
INLINE f32x8 shared_halves(const uint8_t *p, int block_bytes, int block_groups, int groups) {
    f32x8 s = block_halves(p, block_bytes, groups / block_groups);
    return block_groups == 2 ? SHUFFLE8(s, s, 0, 0, 1, 1, 2, 2, 3, 3) : SHUFFLE8(s, s, 0, 0, 0, 0, 1, 1, 1, 1);
}

INLINE f32x8 repeated_half(const uint8_t *p) { return halves8(LOAD(uint16_t, p) + (u16x8){0}); }

/* Weights that are signed bytes stay so where the dot product takes them. Elsewhere they are raised by 128,
 * which a min takes off again. Such a format has the traits SIGNED_BYTES and calls both functions. */
#ifdef DOT_TAKES_SIGNED
#define SIGNED_BYTES .is_signed = 1
INLINE u32x8 raise_signed(u32x8 bytes) { return bytes; }
INLINE void centre_signed(Span *w) {}
#else
#define SIGNED_BYTES .has_min = 1
INLINE u32x8 raise_signed(u32x8 bytes) { return bytes ^ BYTES(0x80); }
INLINE void centre_signed(Span *w) { w->min[0] = w->scale[0] * 128; }
#endif
