/* What a decoder makes of a format's bytes.
 *
 * A decoder unpacks a span: up to 8 groups of 32 weights, which is one K or IQ block or 8 small blocks.
 * A weight is scale * q - min. Scale and min hold per group, or per 16 weights where `is_split`.
 */
#pragma once

#include "unpack.h"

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
    int is_small; /* blocks are groups, so a row may end inside a span; other decoders ignore `groups` */
} Codec;

#define FOR_ALL_GROUPS(g) UNROLL for (int g = 0; g < SPAN_GROUPS; g++)
#define FOR_GROUPS(g) FOR_ALL_GROUPS(g) if (g < groups)

/* The f16 that starts each of `groups` blocks. */
INLINE f32x8 block_halves(const uint8_t *p, int block_bytes, int groups) {
    u16x8 h = {0};
    FOR_GROUPS(g) h[g] = LOAD(uint16_t, p + g * block_bytes);
    return halves8(h);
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
