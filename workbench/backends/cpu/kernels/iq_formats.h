/* The formats that look their weights up: one of 16 values per nibble, or a point of a grid per 4 or 8. */
#pragma once

#include "span.h"

#define TABLE static const __attribute__((unused, aligned(64)))
#include "tables.h"

/* ---- 16 values ---- */

/* IQ4_NL: f16 scale, 16 bytes of nibbles. */
INLINE void decode_iq4_nl(const uint8_t *p, int groups, Span *w) {
    w->scale[0] = block_halves(p, 18, groups);
    FOR_GROUPS(g) w->q[g] = pick_bytes(raise_signed(twice(IQ4_VALUES)), nibbles(p + 18 * g + 2));
    centre_signed(w);
}

/* IQ4_XS: f16 scale, 8 factors as 2 bytes of top bit pairs and 4 of nibbles, 128 bytes of nibbles.
 * Factors centre on 32. */
INLINE void decode_iq4_xs(const uint8_t *p, int groups, Span *w) {
    i32x8 factors = fields(LOAD(uint16_t, p + 2), 2) << 4 | fields(LOAD(uint32_t, p + 4), 4);
    w->scale[0] = repeated_half(p) * CONVERT(factors - 32, f32x8);
    FOR_ALL_GROUPS(g) w->q[g] = pick_bytes(raise_signed(twice(IQ4_VALUES)), nibbles(p + 8 + 16 * g));
    centre_signed(w);
}

#define FP4_CENTRE 12 /* the largest value */
INLINE u32x8 raised_fp4_values(void) { return (u32x8)((u8x32)twice(FP4_VALUES) + FP4_CENTRE); }

/* MXFP4: a byte e for the scale 2^(e - 128), 16 bytes of nibbles. */
INLINE void decode_mxfp4(const uint8_t *p, int groups, Span *w) {
    uint64_t bytes = 0;
    FOR_GROUPS(g) bytes |= (uint64_t)p[17 * g] << 8 * g;
    i32x8 e = integer_bytes8(bytes), is_subnormal = COMPARE8(e, <, 2);
    i32x8 present = COMPARE8(((i32x8){0, 1, 2, 3, 4, 5, 6, 7}), <, groups);
    w->scale[0] = (f32x8)(((is_subnormal & (e + 1) << 21) | (~is_subnormal & (e - 1) << 23)) & present);
    w->min[0] = w->scale[0] * FP4_CENTRE;
    FOR_GROUPS(g) w->q[g] = pick_bytes(raised_fp4_values(), nibbles(p + 17 * g + 1));
}

/* A span's E4M3 scales as f16, in NVFP4_UNIT. As in llama.cpp, the sign is ignored, and a NaN counts as zero. */
#define NVFP4_UNIT (E4M3_AS_HALF / 2) /* the table's values are doubled */
INLINE u16x16 nvfp4_scales(const uint8_t *p, int groups) {
    u32x4 fours = {0};
    FOR_PAIRS(i) fours[i] = LOAD(uint32_t, p + 36 * i);
    u8x16 bytes = (u8x16)fours & 0x7F & (u8x16)((u8x16)fours != 0x7F);
    return widened((const uint8_t *)&bytes) << 7;
}

/* NVFP4: four scales, then for each of them 8 bytes of nibbles with the values of MXFP4. */
INLINE void decode_nvfp4(const uint8_t *p, int groups, Span *w) {
    u16x16 scales = nvfp4_scales(p, groups);
    UNROLL for (int half = 0; half < 2; half++) {
        w->scale[half] = halves8(LOAD(u16x8, (uint16_t *)&scales + 8 * half)) * NVFP4_UNIT;
        w->min[half] = w->scale[half] * FP4_CENTRE;
    }
    FOR_GROUPS(g) w->q[g] = pick_bytes(raised_fp4_values(), nibbles_by_eight(p + g / 2 * 36 + 4 + g % 2 * 16));
}

/* ---- Grids of sizes, with a sign for each weight ---- */

#define GRID_CENTRE 64 /* above every size, and low enough to keep every weight below 128 */

/* The points of a grid that `indices`, an array of any type, names for one group. */
#define FOUR_POINTS(grid, indices) four_entries(grid, (indices)[0], (indices)[1], (indices)[2], (indices)[3])
#define EIGHT_POINTS(grid, indices) ({                          \
    int at_[8];                                                 \
    UNROLL for (int i_ = 0; i_ < 8; i_++) at_[i_] = (indices)[i_]; \
    eight_entries(grid, at_); })

/* The factors of these formats are odd: n stands for 2n + 1 units. */
INLINE void set_scale(Span *w, int half, f32x8 unit, i32x8 factors, float centre) {
    w->scale[half] = unit * CONVERT(2 * factors + 1, f32x8);
    w->min[half] = w->scale[half] * centre;
}

/* Each byte holds 7 signs; the eighth makes the number of negative weights even. */
INLINE u32x8 with_eighth_signs(u32x8 signs) {
#ifdef HAVE_AVX2
    const u32x8 parities = {0x00808000, 0x80000080, 0x80000080, 0x00808000, 0x00808000, 0x80000080, 0x80000080, 0x00808000};
    return signs | pick_bytes(parities, (signs ^ signs >> 4) & BYTES(0x0F));
#else
    u32x8 odd = signs ^ signs << 4;
    odd ^= odd << 2;
    odd ^= odd << 1;
    return signs | (odd & BYTES(0x80));
#endif
}

/* The XXS formats have a word per group: four times 7 signs under a 4-bit factor. Returns the signs. */
INLINE u32x8 unpack_xxs(u32x8 words, f32x8 unit, Span *w) {
    set_scale(w, 0, unit, (i32x8)(words >> 28), GRID_CENTRE);
    u32x8 pairs = (words & 0x3FFF) | (words << 2 & 0x3FFF0000);
    return with_eighth_signs((pairs & 0x007F007F) | (pairs << 1 & 0x7F007F00));
}

/* 16 indices: a byte of `low` under a field of `width` bits. Lane i of `high` holds the field of index i
 * as the (i % count)-th. Multiplying is the only way that AVX2 has to shift such lanes unequally. */
INLINE u16x16 long_indices(const uint8_t *low, u16x16 high, int width, int count) {
    u16x16 to_top;
    UNROLL for (int i = 0; i < 16; i++) to_top[i] = 1 << (16 - width - i % count * width);
    return widened(low) | (high * to_top >> (8 - width) & (uint16_t)(((1 << width) - 1) << 8));
}

/* Lane i holds, in its low bytes, the (i / count)-th of some numbers of `size` bytes. */
INLINE u16x16 repeated(uint64_t numbers, int size, int count) {
    u16x16 indices;
    UNROLL for (int i = 0; i < 16; i++) indices[i] = i / count * size * 0x0101 + 0x0100;
    return (u16x16)pick_bytes((u32x8)(numbers + (u64x4){0}), (u32x8)indices);
}

/* IQ3_XXS: f16 scale, 64 indices, 8 words of signs and factor. */
INLINE void decode_iq3_xxs(const uint8_t *p, int groups, Span *w) {
    Signs signs = signs_of(unpack_xxs(LOAD(u32x8, p + 66), repeated_half(p) / 4, w));
    FOR_ALL_GROUPS(g) w->q[g] = around(GRID_CENTRE, EIGHT_POINTS(IQ3_XXS_GRID, p + 2 + 8 * g), &signs, g);
}

/* IQ3_S: f16 scale, 64 indices, 8 bytes of their ninth bits, 32 of signs, 8 nibbles of factors. */
INLINE void decode_iq3_s(const uint8_t *p, int groups, Span *w) {
    set_scale(w, 0, repeated_half(p), fields(LOAD(uint32_t, p + 106), 4), GRID_CENTRE);
    u16x16 at[4];
    UNROLL for (int i = 0; i < 4; i++) at[i] = long_indices(p + 2 + 16 * i, LOAD(uint16_t, p + 66 + 2 * i) + (u16x16){0}, 1, 16);
    KEEP_IN_MEMORY(at);
    Signs signs = signs_of(LOAD(u32x8, p + 74));
    FOR_ALL_GROUPS(g) w->q[g] = around(GRID_CENTRE, EIGHT_POINTS(IQ3_S_GRID, (uint16_t *)at + 8 * g), &signs, g);
}

/* IQ2_XXS: f16 scale, then for each group 4 indices and a word of signs and factor. */
INLINE void decode_iq2_xxs(const uint8_t *p, int groups, Span *w) {
    u32x8 words = SHUFFLE8(LOAD(u32x8, p + 2), LOAD(u32x8, p + 34), 1, 3, 5, 7, 9, 11, 13, 15);
    Signs signs = signs_of(unpack_xxs(words, repeated_half(p) / 8, w));
    FOR_ALL_GROUPS(g) w->q[g] = around(GRID_CENTRE, FOUR_POINTS(IQ2_XXS_GRID, p + 2 + 8 * g), &signs, g);
}

/* IQ2_XS: f16 scale, 32 times 7 signs over a 9-bit index, 16 nibbles of factors. */
INLINE void decode_iq2_xs(const uint8_t *p, int groups, Span *w) {
    u16x16 at[2];
    u32x8 fours[2];
    UNROLL for (int half = 0; half < 2; half++) {
        set_scale(w, half, repeated_half(p) / 8, fields(LOAD(uint32_t, p + 66 + 4 * half), 4), GRID_CENTRE);
        u16x16 both = LOAD(u16x16, p + 2 + 32 * half);
        at[half] = both & 511;
        fours[half] = pick_bytes((u32x8)(both >> 9), (u32x8){0x06040200, 0x0E0C0A08, 0, 0, 0x06040200, 0x0E0C0A08});
    }
    Signs signs = signs_of(with_eighth_signs(SHUFFLE8(fours[0], fours[1], 0, 1, 4, 5, 8, 9, 12, 13)));
    KEEP_IN_MEMORY(at);
    FOR_ALL_GROUPS(g) w->q[g] = around(GRID_CENTRE, FOUR_POINTS(IQ2_XS_GRID, (uint16_t *)at + 4 * g), &signs, g);
}

/* IQ2_S: f16 scale, 32 indices, 32 bytes of signs, 8 of the indices' top bit pairs, 16 nibbles of factors. */
INLINE void decode_iq2_s(const uint8_t *p, int groups, Span *w) {
    u16x16 at[2];
    UNROLL for (int half = 0; half < 2; half++) {
        set_scale(w, half, repeated_half(p) / 8, fields(LOAD(uint32_t, p + 74 + 4 * half), 4), GRID_CENTRE);
        at[half] = long_indices(p + 2 + 16 * half, repeated(LOAD(uint64_t, p + 66 + 4 * half), 2, 8), 2, 8);
    }
    KEEP_IN_MEMORY(at);
    Signs signs = signs_of(LOAD(u32x8, p + 34));
    FOR_ALL_GROUPS(g) w->q[g] = around(GRID_CENTRE, FOUR_POINTS(IQ2_S_GRID, (uint16_t *)at + 4 * g), &signs, g);
}

/* ---- A grid of -1, 0 and 1, moved up or down by an eighth. The table holds 0, 8 and 16 eighths. ---- */

/* IQ1_S: f16 scale, 32 indices, then 16 bits per group: the top 3 of each index, a 3-bit factor, and a bit
 * that moves the group down. */
INLINE void decode_iq1_s(const uint8_t *p, int groups, Span *w) {
    i32x8 rest = CONVERT(LOAD(u16x8, p + 34), i32x8);
    set_scale(w, 0, repeated_half(p) / 8, rest >> 12 & 7, 1);
    w->min[0] *= CONVERT(7 + (rest >> 14 & 2), f32x8);
    u16x16 at[2];
    UNROLL for (int half = 0; half < 2; half++)
        at[half] = long_indices(p + 2 + 16 * half, repeated(LOAD(uint64_t, p + 34 + 8 * half), 2, 4), 3, 4);
    KEEP_IN_MEMORY(at);
    FOR_ALL_GROUPS(g) w->q[g] = FOUR_POINTS(IQ1_GRID, (uint16_t *)at + 4 * g);
}

/* IQ1_M: 32 indices, a nibble for each with its top 3 bits under one that moves the point down, then four
 * times 16 bits: four 3-bit factors under a nibble of the f16 scale. */
INLINE void decode_iq1_m(const uint8_t *p, int groups, Span *w) {
    uint64_t rest = LOAD(uint64_t, p + 48);
    uint16_t scale = (rest >> 12 & 0xF) | (rest >> 24 & 0xF0) | (rest >> 36 & 0xF00) | (rest >> 48 & 0xF000);
    u16x16 at[2];
    UNROLL for (int half = 0; half < 2; half++) {
        u32x8 factors = (LOAD(uint32_t, p + 48 + 4 * half) + (u32x8){0}) >> (u32x8){0, 3, 6, 9, 16, 19, 22, 25} & 7;
        set_scale(w, half, halves8(scale + (u16x8){0}) / 8, (i32x8)factors, 9);
        at[half] = long_indices(p + 16 * half, repeated(LOAD(uint64_t, p + 32 + 8 * half), 2, 4), 4, 4) & 2047;
    }
    KEEP_IN_MEMORY(at);
    FOR_ALL_GROUPS(g) {
        u32x8 down = (LOAD(uint32_t, p + 32 + 2 * g) + (u32x8){0}) & (u32x8){8, 8, 0x80, 0x80, 0x800, 0x800, 0x8000, 0x8000};
        w->q[g] = FOUR_POINTS(IQ1_GRID, (uint16_t *)at + 4 * g) | ((u32x8)COMPARE8(down, ==, 0) & BYTES(2));
    }
}
