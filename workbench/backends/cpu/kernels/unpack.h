/* Bit unpacking and table look-ups for the decoders. Like those of simd.h, each has a portable body. */
#pragma once

#include "simd.h"

/* Portable bodies that go lane by lane are called: inlined into every decoder, they take long to compile. */
#ifdef HAVE_AVX2
#define LANEWISE INLINE
#else
#define LANEWISE static __attribute__((noinline, unused))
#endif

/* 16 bytes in each half of a vector. */
INLINE u32x8 twice(const void *p) {
#ifdef HAVE_AVX2
    return (u32x8)_mm256_broadcastsi128_si256(_mm_loadu_si128(p));
#else
    u32x8 both;
    memcpy(&both, p, 16);
    memcpy((char *)&both + 16, p, 16);
    return both;
#endif
}

/* The low nibbles of 16 bytes, then their high nibbles. */
INLINE u32x8 nibbles(const uint8_t *p) { return twice(p) >> (u32x8){0, 0, 0, 0, 4, 4, 4, 4} & BYTES(0x0F); }

/* Lane i is the i-th field of `width` bits. */
INLINE i32x8 fields(uint32_t bits, int width) {
    return (i32x8)((bits + (u32x8){0}) >> (u32x8){0, 1, 2, 3, 4, 5, 6, 7} * width & ((1 << width) - 1));
}

/* 16 bytes, each in a lane of its own. */
LANEWISE u16x16 widened(const uint8_t *p) {
#ifdef HAVE_AVX2
    return (u16x16)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)p));
#else
    u16x16 lanes;
    for (int i = 0; i < 16; i++) lanes[i] = p[i];
    return lanes;
#endif
}

/* Byte i is 0x10 where bit i is set. */
INLINE u32x8 fifth_bits(uint32_t bits) {
#ifdef HAVE_AVX512
    return (u32x8)_mm256_maskz_set1_epi8(bits, 0x10);
#else
    u32x8 four_each = (bits + (u32x8){0}) >> (u32x8){0, 4, 8, 12, 16, 20, 24, 28} & 0xF;
    return four_each * 0x02040810 & BYTES(0x10);
#endif
}

/* Each byte of `indices`, which is below 16, picks a byte from its own half of `table`. */
LANEWISE u32x8 pick_bytes(u32x8 table, u32x8 indices) {
#ifdef HAVE_AVX2
    return (u32x8)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#else
    uint8_t picked[32];
    for (int i = 0; i < 32; i++) picked[i] = ((uint8_t *)&table)[i / 16 * 16 + ((uint8_t *)&indices)[i]];
    return LOAD(u32x8, picked);
#endif
}

/* Four entries of 8 bytes, and eight of 4. Broadcasts and blends keep off the shuffle port, and unlike
 * gather instructions are fast on every CPU. */
LANEWISE u32x8 four_entries(const unsigned long long *table, int a, int b, int c, int d) {
#ifdef HAVE_AVX2
    __m256i low = _mm256_blend_epi32(_mm256_set1_epi64x(table[a]), _mm256_set1_epi64x(table[b]), 0x0C);
    __m256i high = _mm256_blend_epi32(_mm256_set1_epi64x(table[c]), _mm256_set1_epi64x(table[d]), 0xC0);
    return (u32x8)_mm256_blend_epi32(low, high, 0xF0);
#else
    return (u32x8)(u64x4){table[a], table[b], table[c], table[d]};
#endif
}

LANEWISE u32x8 eight_entries(const unsigned int *table, const int at[8]) {
#ifdef HAVE_AVX2
    __m256i pairs[4];
    UNROLL for (int i = 0; i < 4; i++)
        pairs[i] = _mm256_blend_epi32(_mm256_set1_epi32(table[at[2 * i]]), _mm256_set1_epi32(table[at[2 * i + 1]]), 0xAA);
    return (u32x8)_mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xCC), _mm256_blend_epi32(pairs[2], pairs[3], 0xCC), 0xF0);
#else
    u32x8 entries;
    for (int i = 0; i < 8; i++) entries[i] = table[at[i]];
    return entries;
#endif
}

/* Byte i is `centre` minus that of `sizes` where bit i of `signs` is set, and plus it elsewhere. */
LANEWISE u32x8 around(uint8_t centre, u32x8 sizes, uint32_t signs) {
#if defined(HAVE_AVX512)
    return (u32x8)_mm256_mask_sub_epi8((__m256i)((u8x32)sizes + centre), signs, _mm256_set1_epi8(centre), (__m256i)sizes);
#elif defined(HAVE_AVX2)
    u8x32 spread = (u8x32)pick_bytes(signs + (u32x8){0}, (u32x8){0, 0, 1, 1, 2, 2, 3, 3} * BYTES(1));
    u8x32 own = (u8x32)(0x8040201008040201 + (u64x4){0}), negative = (u8x32)((spread & own) == own);
    return (u32x8)(((u8x32)sizes ^ negative) - negative + centre);
#else
    u32x8 ones = fifth_bits(signs) >> 4;
    return BYTES(centre) + sizes - 2 * (sizes & ((ones << 8) - ones));
#endif
}
