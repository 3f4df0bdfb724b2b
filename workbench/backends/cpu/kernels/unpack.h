/* Bit unpacking and table look-ups for the decoders. Like those of simd.h, each has a portable body. */
#pragma once

#include "simd.h"

/* Portable bodies that go lane by lane are called: inlined into every decoder, they take long to compile. */
#if defined(HAVE_AVX2) || defined(HAVE_NEON)
#define LANEWISE INLINE
#else
#define LANEWISE static __attribute__((noinline, unused))
#endif

VECTOR(u8x16, uint8_t, 16);
VECTOR(u32x4, uint32_t, 16);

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

/* The low nibbles of 8 bytes, their high nibbles, and the same of the next 8. */
LANEWISE u32x8 nibbles_by_eight(const uint8_t *p) {
#ifdef HAVE_NEON
    uint64x2_t low = (uint64x2_t)(vld1q_u8(p) & 0x0F), high = (uint64x2_t)(vld1q_u8(p) >> 4);
    return JOIN(u32x8, vzip1q_u64(low, high), vzip2q_u64(low, high));
#else
    u32x8 both = twice(p);
    return SHUFFLE8(both, both, 0, 1, 0, 1, 6, 7, 6, 7) >> (u32x8){0, 0, 4, 4, 0, 0, 4, 4} & BYTES(0x0F);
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

/* Byte i is bit i. */
LANEWISE u32x8 bits_as_bytes(uint32_t bits) {
#if defined(HAVE_AVX512)
    return (u32x8)_mm256_maskz_set1_epi8(bits, 1);
#elif defined(HAVE_AVX2)
    u32x8 spread = pick_bytes(bits + (u32x8){0}, (u32x8){0, 0, 1, 1, 2, 2, 3, 3} * BYTES(1));
    return (u32x8)_mm256_min_epu8((__m256i)spread & _mm256_set1_epi64x(0x8040201008040201), _mm256_set1_epi8(1));
#elif defined(HAVE_NEON)
    return JOIN(u32x8, bit_mask(bits, 0) & 1, bit_mask(bits, 1) & 1);
#else
    return fifth_bits(bits) >> 4;
#endif
}

/* Byte i is the i-th bit pair of 8 bytes. */
LANEWISE u32x8 pairs_as_bytes(const uint8_t *p) {
#if defined(HAVE_AVX2)
    /* Each lane takes one pair from each of four bytes; transposing puts them in order. */
    u32x8 both = (u32x8)(LOAD(uint64_t, p) + (u64x4){0});
    u32x8 planes = SHUFFLE8(both, both, 0, 0, 0, 0, 5, 5, 5, 5) >> (u32x8){0, 2, 4, 6, 0, 2, 4, 6} & BYTES(3);
    return pick_bytes(planes, (u32x8){0, 1, 2, 3, 0, 1, 2, 3} * BYTES(1) + 0x0C080400);
#elif defined(HAVE_NEON)
    const int8x16_t shifts = {0, -2, -4, -6, 0, -2, -4, -6, 0, -2, -4, -6, 0, -2, -4, -6};
    const uint8x16_t source = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    uint8x16_t both = (uint8x16_t)vdupq_n_u64(LOAD(uint64_t, p));
    return JOIN(u32x8, vshlq_u8(vqtbl1q_u8(both, source), shifts) & 3, vshlq_u8(vqtbl1q_u8(both, source + 4), shifts) & 3);
#else
    u32x8 lanes = CONVERT(LOAD(u8x8, p), u32x8);
    lanes |= lanes << 12;
    return (lanes | lanes << 6) & BYTES(3);
#endif
}

/* Four entries of 8 bytes, and eight of 4. Broadcasts and blends keep off the shuffle port, and unlike
 * gather instructions are fast on every CPU. AVX2's blend reaches only 16 of AVX-512's 32 registers, and GCC
 * would surround it with moves, so masks take its place there. */
LANEWISE u32x8 four_entries(const unsigned long long *table, int a, int b, int c, int d) {
#if defined(HAVE_AVX2) && defined(__AVX512VL__)
    __m256i entries = _mm256_set1_epi64x(table[a]);
    entries = _mm256_mask_broadcastq_epi64(entries, 2, _mm_loadu_si64(table + b));
    entries = _mm256_mask_broadcastq_epi64(entries, 4, _mm_loadu_si64(table + c));
    return (u32x8)_mm256_mask_broadcastq_epi64(entries, 8, _mm_loadu_si64(table + d));
#elif defined(HAVE_AVX2)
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
#if defined(HAVE_AVX2) && defined(__AVX512VL__)
    __m256i fours[2];
    UNROLL for (int i = 0; i < 8; i++)
        fours[i / 4] = i % 4 ? _mm256_mask_set1_epi32(fours[i / 4], 0x11 << i % 4, table[at[i]]) : _mm256_set1_epi32(table[at[i]]);
    return (u32x8)_mm256_mask_blend_epi64(0xC, fours[0], fours[1]);
#elif defined(HAVE_AVX2)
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

/* A bit for each of 8 times 32 weights, in the form that `around` takes fastest. */
typedef struct {
    u32x8 bits[2];
} Signs;

INLINE Signs signs_of(u32x8 bits) {
#if defined(HAVE_AVX2) && !defined(HAVE_AVX512)
    /* Each half gets the bytes for that half of every group. A byte becomes 16 bits: its even bits, moved up by one,
     * under its odd bits. The lowest bit of both is set, so that no shift in `around` leaves a zero. */
    u32x8 sorted = pick_bytes(bits, (u32x8){0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A, 0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A});
    sorted = SHUFFLE8(sorted, sorted, 0, 1, 4, 5, 2, 3, 6, 7);
    __m256i even = (__m256i)(sorted << 1 | BYTES(1)), odd = (__m256i)(sorted | BYTES(1));
    return (Signs){{(u32x8)_mm256_unpacklo_epi8(even, odd), (u32x8)_mm256_unpackhi_epi8(even, odd)}};
#else
    return (Signs){{bits}};
#endif
}

/* Byte i is `centre` minus that of `sizes` where the group's i-th sign is set, and plus it elsewhere. */
LANEWISE u32x8 around(uint8_t centre, u32x8 sizes, Signs *signs, int group) {
#if defined(HAVE_AVX2) && !defined(HAVE_AVX512)
    /* Multiplying shifts each weight's sign to the top of its byte. */
    u32x8 spread = pick_bytes(signs->bits[group / 4], (u32x8){0, 0, 2, 2, 0, 0, 2, 2} * BYTES(1) + (0x01000100 + BYTES(group % 4 * 4)));
    __m256i on_top = _mm256_mullo_epi16((__m256i)spread, _mm256_set1_epi64x(0x0001000400100040));
    return (u32x8)((u8x32)_mm256_sign_epi8((__m256i)sizes, on_top) + centre);
#else
    if (group == 0) KEEP_IN_MEMORY(signs->bits[0]);
    uint32_t bits = ((uint32_t *)signs->bits)[group];
#if defined(HAVE_AVX512)
    return (u32x8)_mm256_mask_sub_epi8((__m256i)((u8x32)sizes + centre), bits, _mm256_set1_epi8(centre), (__m256i)sizes);
#elif defined(HAVE_NEON)
    u8x32 negative = JOIN(u8x32, bit_mask(bits, 0), bit_mask(bits, 1));
    return (u32x8)(((u8x32)sizes ^ negative) - negative + centre);
#else
    u32x8 ones = bits_as_bytes(bits);
    return BYTES(centre) + sizes - 2 * (sizes & ((ones << 8) - ones));
#endif
#endif
}
