/* Bit unpacking and table look-ups for the decoders. Like those of simd.h, each has a portable body. */
#pragma once

#include "simd.h"

/* Portable bodies that go lane by lane are called: inlined into every decoder, they take long to compile. */
#if defined(HAVE_AVX2) || defined(HAVE_NEON)
#define LANEWISE INLINE
#else
#define LANEWISE static __attribute__((noinline, unused))
#endif

/* 16 bytes in each half of a vector. */
INLINE u32x8 twice(const void *p) {
#ifdef HAVE_AVX2
    return (u32x8)_mm256_broadcastsi128_si256(_mm_loadu_si128(p));
#elif defined(HAVE_NEON)
    return JOIN(u32x8, vld1q_u8(p), vld1q_u8(p));
#else
    u32x8 both;
    memcpy(&both, p, 16);
    memcpy((char *)&both + 16, p, 16);
    return both;
#endif
}

/* The low nibbles of 16 bytes, then their high nibbles. */
INLINE u32x8 nibbles(const uint8_t *p) {
#ifdef HAVE_NEON
    return JOIN(u32x8, vld1q_u8(p) & 0x0F, vld1q_u8(p) >> 4);
#else
    return twice(p) >> (u32x8){0, 0, 0, 0, 4, 4, 4, 4} & BYTES(0x0F);
#endif
}

/* The low or the high nibble of each byte. */
INLINE u32x8 nibble(u32x8 bytes, int is_high) {
#ifdef HAVE_NEON
    if (is_high) return (u32x8)((u8x32)bytes >> 4); /* shifting bytes needs no mask */
#endif
    return bytes >> (is_high * 4) & BYTES(0x0F);
}

/* Lane i is byte i. */
INLINE i32x8 integer_bytes8(uint64_t bytes) {
#ifdef HAVE_NEON
    uint16x8_t words = vmovl_u8(vcreate_u8(bytes));
    return JOIN(i32x8, vmovl_u16(vget_low_u16(words)), vmovl_high_u16(words));
#else
    return CONVERT(unsigned_bytes8(bytes), i32x8);
#endif
}

/* Lane i is the i-th field of `width` bits. */
INLINE i32x8 fields(uint32_t bits, int width) {
    return (i32x8)((bits + (u32x8){0}) >> (u32x8){0, 1, 2, 3, 4, 5, 6, 7} * width & ((1 << width) - 1));
}

/* 16 bytes, each in a lane of its own. */
LANEWISE u16x16 widened(const uint8_t *p) {
#ifdef HAVE_AVX2
    return (u16x16)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)p));
#elif defined(HAVE_NEON)
    return JOIN(u16x16, vmovl_u8(vld1_u8(p)), vmovl_u8(vld1_u8(p + 8)));
#else
    u16x16 lanes;
    for (int i = 0; i < 16; i++) lanes[i] = p[i];
    return lanes;
#endif
}

#ifdef HAVE_NEON
/* Byte i is 0xFF where bit 16 * half + i is set. */
INLINE uint8x16_t bit_mask(uint32_t bits, int half) {
    uint8x16_t source = vcombine_u8(vdup_n_u8(2 * half), vdup_n_u8(2 * half + 1));
    return vtstq_u8(vqtbl1q_u8((uint8x16_t)vdupq_n_u32(bits), source), (uint8x16_t)vdupq_n_u64(0x8040201008040201));
}
#endif

/* Byte i is 0x10 where bit i is set. */
INLINE u32x8 fifth_bits(uint32_t bits) {
#ifdef HAVE_AVX512
    return (u32x8)_mm256_maskz_set1_epi8(bits, 0x10);
#elif defined(HAVE_NEON)
    return JOIN(u32x8, bit_mask(bits, 0) & 0x10, bit_mask(bits, 1) & 0x10);
#else
    u32x8 four_each = (bits + (u32x8){0}) >> (u32x8){0, 4, 8, 12, 16, 20, 24, 28} & 0xF;
    return four_each * 0x02040810 & BYTES(0x10);
#endif
}

/* Each byte of `indices`, which is below 16, picks a byte from its own half of `table`. */
LANEWISE u32x8 pick_bytes(u32x8 table, u32x8 indices) {
#ifdef HAVE_AVX2
    return (u32x8)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(HAVE_NEON)
    return JOIN(u32x8, vqtbl1q_u8(HALF(uint8x16_t, table, 0), HALF(uint8x16_t, indices, 0)),
                vqtbl1q_u8(HALF(uint8x16_t, table, 1), HALF(uint8x16_t, indices, 1)));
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
#elif defined(HAVE_NEON)
    return JOIN(u32x8, ((uint64x2_t){table[a], table[b]}), ((uint64x2_t){table[c], table[d]}));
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
#elif defined(HAVE_NEON)
    uint32x4_t low = {table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
    uint32x4_t high = {table[at[4]], table[at[5]], table[at[6]], table[at[7]]};
    return JOIN(u32x8, low, high);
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
#elif defined(HAVE_NEON)
    u8x32 negative = JOIN(u8x32, bit_mask(signs, 0), bit_mask(signs, 1));
    return (u32x8)(((u8x32)sizes ^ negative) - negative + centre);
#else
    u32x8 ones = fifth_bits(signs) >> 4;
    return BYTES(centre) + sizes - 2 * (sizes & ((ones << 8) - ones));
#endif
}
