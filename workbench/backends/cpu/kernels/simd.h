/* The few operations that need an instruction set of their own.
 *
 * Kernels are written once over the types of vectors.h. Each function here has a portable body, so a CPU
 * without a branch of its own still runs everything.
 */
#pragma once

#include "dot.h"
#include "vectors.h"

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

/* Subtracting +0 changes no float, so this compiles to a bare broadcast. */
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf vmax(vf a, vf b) { return choose(a > b, a, b); }

INLINE void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* waits for some cycles, where `yield` does nothing on a core without SMT */
#endif
}

/* ---- Reductions ---- */

INLINE f32x8 fold8(vf x) {
#ifdef HAVE_AVX512
    return (f32x8)_mm512_castps512_ps256(x) + (f32x8)_mm512_extractf64x4_pd((__m512d)x, 1);
#elif defined(HAVE_NEON)
    return JOIN(f32x8, x, splat(-0.0f)); /* adding -0 changes no float, so sums of this half compile to nothing */
#else
    return x;
#endif
}

INLINE float sum8(f32x8 x) {
#ifdef HAVE_NEON
    return vaddvq_f32(HALF(vf, x, 0) + HALF(vf, x, 1));
#else
    x += SHUFFLE8(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
    x += SHUFFLE8(x, x, 2, 3, 0, 1, 6, 7, 4, 5);
    return x[0] + x[1];
#endif
}

INLINE float vsum(vf x) { return sum8(fold8(x)); }

INLINE float largest(vf x) {
#ifdef HAVE_AVX512
    return _mm512_reduce_max_ps(x);
#elif defined(HAVE_NEON)
    return vmaxvq_f32(x);
#else
    x = vmax(x, SHUFFLE8(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
    x = vmax(x, SHUFFLE8(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
    return x[0] > x[1] ? x[0] : x[1];
#endif
}

INLINE f32x8 add_pairs(f32x8 a, f32x8 b) {
    return SHUFFLE8(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE8(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

/* Lane i of the result is the sum of x[i]. */
INLINE f32x8 sum_each(const f32x8 x[8]) {
#ifdef HAVE_NEON
    vf pairs[4];
    UNROLL for (int i = 0; i < 4; i++)
        pairs[i] = vpaddq_f32(HALF(vf, x[2 * i], 0) + HALF(vf, x[2 * i], 1), HALF(vf, x[2 * i + 1], 0) + HALF(vf, x[2 * i + 1], 1));
    return JOIN(f32x8, vpaddq_f32(pairs[0], pairs[1]), vpaddq_f32(pairs[2], pairs[3]));
#else
    f32x8 a = add_pairs(add_pairs(x[0], x[1]), add_pairs(x[2], x[3]));
    f32x8 b = add_pairs(add_pairs(x[4], x[5]), add_pairs(x[6], x[7]));
    return SHUFFLE8(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE8(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
#endif
}

#ifdef HAVE_AVX512
/* The same for 16 whole vectors: neighbours are added within each quarter, and then neighbouring quarters. */
INLINE vf sum_each16(const vf x[16]) {
    enum { EVEN = 0x88, ODD = 0xDD };
    vf y[8];
    UNROLL for (int i = 0; i < 8; i++) y[i] = _mm512_shuffle_ps(x[2 * i], x[2 * i + 1], EVEN) + _mm512_shuffle_ps(x[2 * i], x[2 * i + 1], ODD);
    UNROLL for (int i = 0; i < 4; i++) y[i] = _mm512_shuffle_ps(y[2 * i], y[2 * i + 1], EVEN) + _mm512_shuffle_ps(y[2 * i], y[2 * i + 1], ODD);
    UNROLL for (int i = 0; i < 2; i++) y[i] = _mm512_shuffle_f32x4(y[2 * i], y[2 * i + 1], EVEN) + _mm512_shuffle_f32x4(y[2 * i], y[2 * i + 1], ODD);
    return _mm512_shuffle_f32x4(y[0], y[1], EVEN) + _mm512_shuffle_f32x4(y[0], y[1], ODD);
}
#endif

/* ---- Conversions ---- */

VECTOR(vb, int8_t, LANES);

INLINE f32x8 halves8(u16x8 h) {
#ifdef HAVE_AVX2
    return _mm256_cvtph_ps((__m128i)h);
#elif defined(HAVE_NEON)
    return JOIN(f32x8, vcvt_f32_f16(vget_low_f16((float16x8_t)h)), vcvt_high_f32_f16((float16x8_t)h));
#else
    i32x8 bits = CONVERT(h, i32x8), size = bits & 0x7FFF;
    i32x8 normal = ((size << 13) + (112 << 23)) | ((size >= 0x7C00) & 0x7F800000);
    i32x8 tiny = (i32x8)(CONVERT(size, f32x8) * 0x1p-24f), is_tiny = size < 0x400;
    return (f32x8)((u32x8)((is_tiny & tiny) | (~is_tiny & normal)) | (u32x8)(bits & 0x8000) << 16);
#endif
}

INLINE vf halves(vh h) {
#ifdef HAVE_AVX512
    return _mm512_cvtph_ps((__m256i)h);
#elif defined(HAVE_NEON)
    return vcvt_f32_f16((float16x4_t)h);
#else
    return halves8(h);
#endif
}

INLINE vf brain_floats(vh h) {
#if defined(HAVE_AVX512)
    return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)h), 16);
#elif defined(HAVE_AVX2)
    return (vf)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)h), 16);
#elif defined(HAVE_NEON)
    return (vf)vshll_n_u16(h, 16);
#else
    return (vf)(CONVERT(h, u32x8) << 16);
#endif
}

/* LANES E4M3 numbers as the f16 numbers that are E4M3_AS_HALF times smaller, which have the same low bits.
 * All ones after the sign is NaN: only that carries into the top bit of the exponent. */
#define E4M3_AS_HALF 256.0f
#define E4M3_TO_HALVES(signed_words) ({                  \
    __typeof__(signed_words) bits_ = (signed_words) << 7; \
    bits_ ^ ((bits_ + 0x80) & 0x4000); })

INLINE vh e4m3_as_halves(vb bytes) {
#if defined(HAVE_AVX512)
    return E4M3_TO_HALVES((vh)_mm256_cvtepi8_epi16((__m128i)bytes));
#elif defined(HAVE_AVX2)
    return E4M3_TO_HALVES((vh)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)bytes)));
#elif defined(HAVE_NEON)
    return E4M3_TO_HALVES((vh)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32((uint32_t)bytes))));
#else
    return E4M3_TO_HALVES(CONVERT(bytes, vh));
#endif
}

/* Rounds to nearest even, and saturates instead of overflowing. */
INLINE uint16_t to_half(float x) {
    x = x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x;
#ifdef HAVE_AVX2
    return _cvtss_sh(x, 0);
#elif defined(HAVE_NEON)
    __fp16 half = x;
    return LOAD(uint16_t, &half);
#else
    uint32_t bits = LOAD(uint32_t, &x), sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (size > 0x7F800000) return 0x7E00;
    if (size < 113 << 23) return sign | (uint32_t)__builtin_rintf(__builtin_fabsf(x) * 0x1p24f);
    return sign | (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
#endif
}

INLINE f32x8 unsigned_bytes8(uint64_t bytes) {
#ifdef HAVE_AVX2
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes)));
#elif defined(HAVE_NEON)
    uint16x8_t words = vmovl_u8(vcreate_u8(bytes));
    return JOIN(f32x8, vcvtq_f32_u32(vmovl_u16(vget_low_u16(words))), vcvtq_f32_u32(vmovl_high_u16(words)));
#else
    return CONVERT(LOAD(u8x8, &bytes), f32x8);
#endif
}

INLINE f32x8 signed_bytes8(const uint8_t *p) {
#ifdef HAVE_AVX2
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
#elif defined(HAVE_NEON)
    int16x8_t words = vmovl_s8(LOAD(int8x8_t, p));
    return JOIN(f32x8, vcvtq_f32_s32(vmovl_s16(vget_low_s16(words))), vcvtq_f32_s32(vmovl_high_s16(words)));
#else
    return CONVERT(LOAD(i8x8, p), f32x8);
#endif
}

/* LANES of them. */
INLINE vf signed_bytes(const uint8_t *p) {
#if defined(HAVE_AVX512)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p)));
#elif defined(HAVE_NEON)
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(LOAD(uint32_t, p))))));
#else
    return signed_bytes8(p);
#endif
}

/* The low byte of each lane. */
INLINE void store_bytes(int8_t *out, vi x) {
#if defined(HAVE_AVX512)
    STORE(out, _mm512_cvtepi32_epi8((__m512i)x));
#elif defined(HAVE_AVX2)
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((__m128i *)out, _mm_packs_epi16(words, words));
#elif defined(HAVE_NEON)
    STORE(out, ((vi)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t){0, 4, 8, 12}))[0]);
#else
    STORE(out, CONVERT(x, i8x8));
#endif
}

/* The first `count` elements; the other lanes are zero, and nothing beyond `count` is touched. */
#define LOAD_SOME(type, pointer, count) ({                                          \
    type some_ = {0};                                                               \
    if (__builtin_expect((count) >= LANES, 1)) some_ = LOAD(type, pointer);         \
    else for (int lane_ = 0; lane_ < (count); lane_++) some_[lane_] = (pointer)[lane_]; \
    some_; })

INLINE vf load_floats(const float *p, int count) { return LOAD_SOME(vf, p, count); }
INLINE vh load_words(const uint16_t *p, int count) { return LOAD_SOME(vh, p, count); }
INLINE vb load_bytes(const int8_t *p, int count) { return LOAD_SOME(vb, p, count); }

INLINE void store_floats(float *p, vf x, int count) {
    if (__builtin_expect(count >= LANES, 1)) STORE(p, x);
    else for (int lane = 0; lane < count; lane++) p[lane] = x[lane];
}

/* ---- Functions ---- */

#define ROUNDER 0x1.8p23f /* adding it leaves a small float's nearest integer in the low bits */

/* e^x = 2^n * e^r with |r| <= ln(2) / 2, to about one ulp. Zero below -87; capped at e^88. */
INLINE vf vexp(vf x) {
    vi underflows = x < -87.0f;
    x = choose(underflows, splat(0), choose(x > 88.0f, splat(88.0f), x));
    vf shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    vf r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    vf p = 1.0f / 720 + r * (1.0f / 5040);
    p = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * p)))));
    vf power = (vf)(((vi)shifted - (vi)splat(ROUNDER) + 127) << 23);
    return choose(underflows, splat(0), p * power);
}

INLINE vf silu(vf x) { return x / (1.0f + vexp(-x)); }
