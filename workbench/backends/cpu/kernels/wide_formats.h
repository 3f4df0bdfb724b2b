/* Decoders that make 64 weights at a time, for AVX-512 with VBMI and GFNI: Ice Lake, Zen 4 and later.
 *
 * They serve the formats whose speed is that of their decoding, not of memory. The decoders of the same names without
 * `wide` describe the bytes.
 */
#pragma once

#include "iq_formats.h"

/* Earlier Intel CPUs slow their gathers down against the Downfall attack, and AMD's are microcoded. */
#if defined(__AVX512FP16__) || defined(__AMX_TILE__)
#define GATHERS_ARE_FAST 1
#endif

VECTOR(u8x64, uint8_t, 64);
VECTOR(u16x32, uint16_t, 64);
VECTOR(u64x8, uint64_t, 64);

/* Each byte's own number, from which the compiler works out the constants of permutations. */
#define PLACES ((u8x64)((u64x8){0, 1, 2, 3, 4, 5, 6, 7} * 0x0808080808080808 + 0x0706050403020100))

INLINE u8x64 each_eight(uint64_t bytes) { return (u8x64)(bytes + (u64x8){0}); }

/* The low 6 bits of each index pick a byte. */
INLINE u8x64 permute(u8x64 bytes, u8x64 indices) { return (u8x64)_mm512_permutexvar_epi8((__m512i)indices, (__m512i)bytes); }

/* The same, with zero where a bit of `kept` is clear. */
INLINE u8x64 permute_some(u8x64 bytes, u8x64 indices, uint64_t kept) {
    return (u8x64)_mm512_maskz_permutexvar_epi8(kept, (__m512i)indices, (__m512i)bytes);
}

/* Byte i is the 8 bits that start at bit `starts[i]` of the 64-bit lane in which it lies. */
INLINE u8x64 bits_from(u8x64 lanes, u8x64 starts) { return (u8x64)_mm512_multishift_epi64_epi8((__m512i)starts, (__m512i)lanes); }

/* Bit i of each byte becomes the parity of those of its bits that byte 7 - i of `matrix` names. */
INLINE u8x64 mix_bits(u8x64 bytes, uint64_t matrix) {
    return (u8x64)_mm512_gf2p8affine_epi64_epi8((__m512i)bytes, (__m512i)each_eight(matrix), 0);
}

INLINE u8x64 blend(uint64_t mask, u8x64 clear, u8x64 set) { return (u8x64)_mm512_mask_blend_epi8(mask, (__m512i)clear, (__m512i)set); }

/* 32 bytes, and then any. */
INLINE u8x64 load_32(const uint8_t *p) { return (u8x64)_mm512_castsi256_si512(LOAD(__m256i, p)); }

/* ---- Small blocks ---- */

INLINE void decode_wide_q2_0(const uint8_t *p, int groups, Span *w) {
    w->scale[0] = w->min[0] = shared_halves(p, 18, 2, groups);
    FOR_PAIRS(i) {
        u8x64 eight_each = (u8x64)_mm512_cvtepu16_epi64(LOAD(__m128i, p + 18 * i + 2));
        w->pairs[i] = (vi)(bits_from(eight_each, PLACES % 8 * 2) & 3);
    }
}

INLINE void decode_wide_q1_0(const uint8_t *p, int groups, Span *w) {
    w->min[0] = shared_halves(p, 18, 4, groups);
    w->scale[0] = w->min[0] * 2;
    FOR_PAIRS(i) w->pairs[i] = (vi)_mm512_maskz_set1_epi8(LOAD(uint64_t, p + i / 2 * 18 + 2 + i % 2 * 8), 1);
}

INLINE void decode_wide_nvfp4(const uint8_t *p, int groups, Span *w) {
    const u8x64 values = (u8x64)_mm512_broadcast_i32x4(LOAD(__m128i, FP4_VALUES)) + FP4_CENTRE;
    w->scales = halves(nvfp4_scales(p, groups)) * NVFP4_UNIT;
    w->mins = w->scales * FP4_CENTRE;
    FOR_PAIRS(i) {
        u64x8 doubled = (u64x8)permute(load_32(p + 36 * i + 4), PLACES / 16 * 8 + PLACES % 8);
        w->pairs[i] = (vi)permute(values, (u8x64)(doubled >> (u64x8){0, 4, 0, 4, 0, 4, 0, 4}));
    }
}

/* ---- Grids ---- */

#define EIGHTH_SIGN 0x010204081020407F /* for mix_bits: keeps the low 7 bits, and puts their parity above them */

/* `raised` is 64 sizes plus GRID_CENTRE. `signs` has a bit for each weight of the span. */
INLINE void set_pair(Span *w, int i, u8x64 raised, const void *signs) {
    uint64_t negative = LOAD(uint64_t, (const char *)signs + 8 * i);
    w->pairs[i] = (vi)_mm512_mask_sub_epi8((__m512i)raised, negative, (__m512i)((u8x64){0} + 2 * GRID_CENTRE), (__m512i)raised);
}

/* Returns the signs of the XXS formats' 8 words, and sets the scales. */
INLINE u8x64 unpack_wide_xxs(u32x8 words, f32x8 unit, Span *w) {
    set_scale(w, 0, unit, (i32x8)(words >> 28), GRID_CENTRE);
    u8x64 sevens = bits_from((u8x64)_mm512_castsi256_si512((__m256i)words), PLACES % 4 * 7 + PLACES / 4 % 2 * 32);
    return mix_bits(sevens, EIGHTH_SIGN);
}

/* From the f16 at `p` and 16 nibbles of factors. */
INLINE void set_split_scales(Span *w, const uint8_t *p, const uint8_t *factors) {
    vi odd = ((vi)bits_from(each_eight(LOAD(uint64_t, factors)), PLACES - 1) & 0x1E) | 1;
    w->scales = halves(LOAD(uint16_t, p) + (vh){0}) / 8 * CONVERT(odd, vf);
    w->mins = w->scales * GRID_CENTRE;
}

/* A gather waits for whatever its register held before. GCC clears that only if it cannot see that the mask is full. */
INLINE __m512i gather_points(const unsigned long long *grid, __m512i indices) {
    __mmask8 all = 0xFF;
    __asm__("" : "+k"(all));
    return _mm512_mask_i64gather_epi64(_mm512_setzero_si512(), all, indices, grid, 8);
}

/* A block's n-th index. Several share a load from the block: reading them back from a stored vector is far slower. */
typedef uint32_t IndexOf(const uint8_t *p, int n);

INLINE uint32_t iq2_xxs_index(const uint8_t *p, int n) { return LOAD(uint32_t, p + 2 + n / 4 * 8) >> n % 4 * 8 & 255; }
INLINE uint32_t iq2_xs_index(const uint8_t *p, int n) { return LOAD(uint32_t, p + 2 + n / 2 * 4) >> n % 2 * 16 & 511; }
INLINE uint32_t iq2_s_index(const uint8_t *p, int n) {
    uint64_t lows = _pdep_u64(LOAD(uint32_t, p + 2 + n / 4 * 4), 0x00FF00FF00FF00FF);
    return (lows | _pdep_u64(p[66 + n / 4], 0x0300030003000300)) >> n % 4 * 16 & 0xFFFF;
}

/* Sets the weights from 32 points of 8 sizes. A gather takes their indices from `at`, and single loads from `index_of`. */
INLINE void set_points_of_8(Span *w, const unsigned long long *grid, u16x32 at, IndexOf index_of, const uint8_t *p, const void *signs) {
    FOR_ALL_PAIRS(i) {
#ifdef GATHERS_ARE_FAST
        u8x64 own = permute_some((u8x64)at, PLACES / 8 * 2 + PLACES % 2 + (uint8_t)(16 * i), 0x0303030303030303);
        __m512i sizes = gather_points(grid, (__m512i)own);
#else
        uint32_t own[8];
        UNROLL for (int n = 0; n < 8; n++) own[n] = index_of(p, 8 * i + n);
        __m512i sizes = _mm512_castsi256_si512((__m256i)FOUR_POINTS(grid, own));
        sizes = _mm512_inserti64x4(sizes, (__m256i)FOUR_POINTS(grid, own + 4), 1);
#endif
        set_pair(w, i, (u8x64)sizes + GRID_CENTRE, signs);
    }
}

INLINE void decode_wide_iq2_xxs(const uint8_t *p, int groups, Span *w) {
    u8x64 bytes = LOAD(u8x64, p + 2);
    u32x8 words = (u32x8)_mm512_castsi512_si256((__m512i)permute(bytes, PLACES / 4 * 8 + 4 + PLACES % 4));
    u8x64 signs = unpack_wide_xxs(words, repeated_half(p) / 8, w);
    KEEP_IN_MEMORY(signs);
    u16x32 at = (u16x32)permute_some(bytes, PLACES / 8 * 8 + PLACES / 2 % 4, 0x5555555555555555);
    set_points_of_8(w, IQ2_XXS_GRID, at, iq2_xxs_index, p, &signs);
}

INLINE void decode_wide_iq2_xs(const uint8_t *p, int groups, Span *w) {
    set_split_scales(w, p, p + 66);
    u16x32 both = LOAD(u16x32, p + 2);
    u8x64 signs = mix_bits(permute((u8x64)both, PLACES * 2 + 1), (uint64_t)EIGHTH_SIGN << 1);
    KEEP_IN_MEMORY(signs);
    set_points_of_8(w, IQ2_XS_GRID, both & 511, iq2_xs_index, p, &signs);
}

INLINE void decode_wide_iq2_s(const uint8_t *p, int groups, Span *w) {
    set_split_scales(w, p, p + 74);
    u16x32 tops = (u16x32)bits_from(each_eight(LOAD(uint64_t, p + 66)), PLACES - 1) & 0x300;
    set_points_of_8(w, IQ2_S_GRID, (u16x32)_mm512_cvtepu8_epi16(LOAD(__m256i, p + 2)) | tops, iq2_s_index, p, p + 34);
}

/* The 64 bytes that indices pick from a table of 128, 256 or 512. `top` has the indices' eighth and ninth bits. */
INLINE u8x64 look_up(const void *table, int size, u8x64 indices, const uint64_t top[2]) {
    const __m512i *parts = table;
    u8x64 found[4];
    UNROLL for (int i = 0; i < size / 128; i++)
        found[i] = (u8x64)_mm512_permutex2var_epi8(parts[2 * i], (__m512i)indices, parts[2 * i + 1]);
    if (size == 128) return found[0];
    u8x64 early = blend(top[0], found[0], found[1]);
    return size == 256 ? early : blend(top[1], early, blend(top[0], found[2], found[3]));
}

/* Sets the weights from 64 points of 4 sizes. The grid of `count` points is small enough to be searched in registers,
 * because `codes` has just 3 bits for each size; tables.py says how they are packed. */
INLINE void set_points_of_4(Span *w, const unsigned int *codes, int count, uint64_t sizes, u8x64 indices, uint64_t ninth_bits,
                            const void *signs) {
    const uint64_t top[2] = {_mm512_movepi8_mask((__m512i)indices), ninth_bits}, HIGH_NIBBLE = 0x1020408000000000;
    u8x64 low = look_up(codes, count, indices, top), high = look_up(codes + count / 4, count / 2, indices, top);
    high = blend(top[count == 512], high, mix_bits(high, HIGH_NIBBLE));
    /* After this, the k-th 64 bits of twelves[n] hold points 2k and 2k + 1 of pair 2n, and then those of pair 2n + 1. */
    const u8x64 pair = PLACES / 8 % 2 * 2 + PLACES / 2 % 2, k = PLACES / 16 * 2 + PLACES / 4 % 2, order = 16 * pair + 2 * k + PLACES % 2;
    __m512i lows = (__m512i)permute(low, order), highs = (__m512i)permute(high, order);
    u8x64 twelves[2] = {(u8x64)_mm512_unpacklo_epi8(lows, highs), (u8x64)_mm512_unpackhi_epi8(lows, highs)};
    FOR_ALL_PAIRS(i) {
        u8x64 own = bits_from(twelves[i / 2], PLACES % 4 * 3 + PLACES / 4 % 2 * 16 + (uint8_t)(i % 2 * 32));
        set_pair(w, i, permute(each_eight(sizes) + GRID_CENTRE, own), signs);
    }
}

INLINE void decode_wide_iq3_xxs(const uint8_t *p, int groups, Span *w) {
    u8x64 signs = unpack_wide_xxs(LOAD(u32x8, p + 66), repeated_half(p) / 4, w);
    KEEP_IN_MEMORY(signs);
    set_points_of_4(w, IQ3_XXS_CODES, 256, IQ3_XXS_SIZES[0], LOAD(u8x64, p + 2), 0, &signs);
}

INLINE void decode_wide_iq3_s(const uint8_t *p, int groups, Span *w) {
    set_scale(w, 0, repeated_half(p), fields(LOAD(uint32_t, p + 106), 4), GRID_CENTRE);
    set_points_of_4(w, IQ3_S_CODES, 512, IQ3_S_SIZES[0], LOAD(u8x64, p + 2), LOAD(uint64_t, p + 66), p + 74);
}
