/* Dot products of bytes, four to a lane. Activations lie within 127 of zero. */
#pragma once

#include "vectors.h"

#if defined(HAVE_AVX2) && !defined(HAVE_AVX512) && !defined(__AVXVNNI__)
#define DOT_SATURATES 1
#endif

/* These two cannot multiply by an unsigned byte above 127, and take signed weights instead. */
#if defined(DOT_SATURATES) || defined(HAVE_NEON)
#define DOT_TAKES_SIGNED 1
#endif

#ifdef HAVE_NEON
INLINE vi dot4(vi sum, int8x16_t w, int8x16_t x) {
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, w, x);
#else
    /* Two products are at most 2 * 128 * 127, which fits 16 bits. */
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#endif
}
#endif

/* Adds to each lane the dot product of its four unsigned bytes in `w` and four signed bytes in `x`. */
INLINE i32x8 dot8(i32x8 sum, u32x8 w, i32x8 x) {
#if defined(HAVE_AVX512)
    return (i32x8)_mm256_dpbusd_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
#elif defined(DOT_SATURATES)
    return sum + (i32x8)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)w, (__m256i)x), _mm256_set1_epi16(1));
#elif defined(HAVE_AVX2)
    return (i32x8)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
#elif defined(HAVE_NEON)
    return JOIN(i32x8, dot4(HALF(vi, sum, 0), HALF(int8x16_t, w, 0), HALF(int8x16_t, x, 0)),
                dot4(HALF(vi, sum, 1), HALF(int8x16_t, w, 1), HALF(int8x16_t, x, 1)));
#else
    i32x8 even = (i32x8)((i16x16)(w & 0x00FF00FF) * ((i16x16)((u32x8)x << 8) >> 8));
    i32x8 odd = (i32x8)((i16x16)(w >> 8 & 0x00FF00FF) * ((i16x16)x >> 8));
    return sum + ((i32x8)((u32x8)even << 16) >> 16) + (even >> 16) + ((i32x8)((u32x8)odd << 16) >> 16) + (odd >> 16);
#endif
}

/* The same for weights of a format whose `is_signed` is set, as it is only with DOT_TAKES_SIGNED. */
INLINE i32x8 dot8_as(int is_signed, i32x8 sum, u32x8 w, i32x8 x) {
#ifdef DOT_SATURATES
    if (is_signed)
        return dot8(sum, (u32x8)_mm256_abs_epi8((__m256i)w), (i32x8)_mm256_sign_epi8((__m256i)x, (__m256i)w));
#endif
    return dot8(sum, w, x);
}

INLINE vi dot_as(int is_signed, vi sum, vi w, vi x) {
#ifdef HAVE_AVX512
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
#elif defined(HAVE_NEON)
    return dot4(sum, (int8x16_t)w, (int8x16_t)x);
#else
    return dot8_as(is_signed, sum, (u32x8)w, x);
#endif
}

/* The same, with x[i] in every lane. On NEON four calls share one load, if `i` is a constant. */
INLINE vi dot_with_lane(int is_signed, vi sum, vi w, const int32_t *x, int i) {
#if defined(HAVE_NEON) && defined(__ARM_FEATURE_DOTPROD)
    int8x16_t four = LOAD(int8x16_t, x + i / 4 * 4);
    switch (i % 4) {
    case 0: return vdotq_laneq_s32(sum, (int8x16_t)w, four, 0);
    case 1: return vdotq_laneq_s32(sum, (int8x16_t)w, four, 1);
    case 2: return vdotq_laneq_s32(sum, (int8x16_t)w, four, 2);
    default: return vdotq_laneq_s32(sum, (int8x16_t)w, four, 3);
    }
#else
    return dot_as(is_signed, sum, w, LOAD(int32_t, x + i) + (vi){0});
#endif
}
