/* The K formats: blocks of 256 evenly spaced weights, with a small factor for each 16 or 32. */
#pragma once

#include "span.h"

/* 64 bytes hold the low two bits of 256 weights; each 32 of them serve four groups. */
INLINE u32x8 bit_pairs(const uint8_t *p, int group) { return LOAD(u32x8, p + group / 4 * 32) >> (group % 4 * 2) & BYTES(3); }

/* Q2_K: 16 bytes with a factor of the scale under one of the min, 64 of bit pairs, f16 scale, f16 min. */
INLINE void decode_q2_k(const uint8_t *p, int groups, Span *w) {
    UNROLL for (int half = 0; half < 2; half++) {
        uint64_t factors = LOAD(uint64_t, p + 8 * half);
        w->scale[half] = repeated_half(p + 80) * unsigned_bytes8(factors & 0x0F0F0F0F0F0F0F0F);
        w->min[half] = repeated_half(p + 82) * unsigned_bytes8(factors >> 4 & 0x0F0F0F0F0F0F0F0F);
    }
    FOR_ALL_GROUPS(g) w->q[g] = bit_pairs(p + 16, g);
}

/* Q3_K: 32 bytes of third bits, 64 of bit pairs, 16 factors as 8 bytes of nibbles and 4 of their top two
 * bits, f16 scale. Weights centre on 4 and factors on 32. */
INLINE void decode_q3_k(const uint8_t *p, int groups, Span *w) {
    uint64_t low = LOAD(uint64_t, p + 96), top = LOAD(uint32_t, p + 104);
    top |= top >> 2 << 32;
    UNROLL for (int half = 0; half < 2; half++) {
        uint64_t factors = (low >> 4 * half & 0x0F0F0F0F0F0F0F0F) | (top << (4 - 4 * half) & 0x3030303030303030);
        w->scale[half] = repeated_half(p + 108) * (unsigned_bytes8(factors) - 32);
        w->min[half] = w->scale[half] * 4;
    }
    u32x8 third = LOAD(u32x8, p);
    FOR_ALL_GROUPS(g) w->q[g] = bit_pairs(p + 32, g) | ((g < 2 ? third << (2 - g) : third >> (g - 2)) & BYTES(4));
}

/* Q4_K and Q5_K: f16 scale, f16 min, 12 bytes of 6-bit factors, [32 bytes of fifth bits], 128 of nibbles.
 * Factors of groups 0-3 fill the low 6 bits of two words; those of groups 4-7 are a nibble of the third
 * word under the top 2 bits of the same two. */
INLINE void decode_k(const uint8_t *p, Span *w, int bits) {
    uint32_t scales = LOAD(uint32_t, p + 4), mins = LOAD(uint32_t, p + 8), rest = LOAD(uint32_t, p + 12);
    uint64_t late_scales = (rest & BYTES(0x0F)) | (scales >> 2 & BYTES(0x30));
    uint64_t late_mins = (rest >> 4 & BYTES(0x0F)) | (mins >> 2 & BYTES(0x30));
    w->scale[0] = repeated_half(p) * unsigned_bytes8((scales & BYTES(0x3F)) | late_scales << 32);
    w->min[0] = repeated_half(p + 2) * unsigned_bytes8((mins & BYTES(0x3F)) | late_mins << 32);
    FOR_ALL_GROUPS(g) {
        w->q[g] = nibble(LOAD(u32x8, p + (bits == 5 ? 48 : 16) + g / 2 * 32), g % 2);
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
            u32x8 low = nibble(LOAD(u32x8, p + 64 * half + g % 2 * 32), g / 2);
            w->q[4 * half + g] = low | ((g < 2 ? pairs << (4 - 2 * g) : pairs >> (2 * g - 4)) & BYTES(0x30));
        }
    }
}

/* Q8_K: f32 scale, 256 signed bytes, 16 sums of them that only activations have a use for. */
INLINE void decode_q8_k(const uint8_t *p, int groups, Span *w) {
    w->scale[0] = LOAD(float, p) - (f32x8){0};
    FOR_ALL_GROUPS(g) w->q[g] = raise_signed(LOAD(u32x8, p + 4 + 32 * g));
    centre_signed(w);
}
