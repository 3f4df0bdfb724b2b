/* Vector types and the few operations that need an instruction set of their own.
 *
 * Kernels are written once over the compiler's vector types. Each function here has a portable body,
 * so a CPU without a branch of its own still runs everything. Quantised weights are decoded 32 at a
 * time; `vf` and `vi` have the widest native width.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define HAVE_AVX2 1
#include <immintrin.h>
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512VNNI__)
#define HAVE_AVX512 1
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define VECTOR(name, type, bytes) typedef type name __attribute__((vector_size(bytes)))

#ifdef HAVE_AVX512
#define LANES 16
#else
#define LANES 8
#endif

VECTOR(u8x8, uint8_t, 8);
VECTOR(i8x8, int8_t, 8);
VECTOR(u8x32, uint8_t, 32);
VECTOR(u16x8, uint16_t, 16);
VECTOR(u16x16, uint16_t, 32);
VECTOR(i16x16, int16_t, 32);
VECTOR(u32x8, uint32_t, 32); /* also serves as 32 bytes */
VECTOR(i32x8, int32_t, 32);
VECTOR(u64x4, uint64_t, 32);
VECTOR(f32x8, float, 32);
VECTOR(vh, uint16_t, LANES * 2);
VECTOR(vi, int32_t, LANES * 4);
VECTOR(vf, float, LANES * 4);

#define LOAD(type, pointer) ({ type loaded_; memcpy(&loaded_, pointer, sizeof loaded_); loaded_; })
#define STORE(pointer, value) ({ __typeof__(value) stored_ = (value); memcpy(pointer, &stored_, sizeof stored_); })
#define CONVERT __builtin_convertvector
#define BYTES(byte) (0x01010101u * (byte))

#ifdef __clang__
#define SHUFFLE8(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE8(a, b, ...) __builtin_shuffle(a, b, (i32x8){__VA_ARGS__})
#endif

/* Stops the compiler from regrouping a chain of integer sums into one that spills. */
#ifdef HAVE_AVX2
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_REGISTER(x)
#endif

/* Lanes are then read with loads, which cost less than the shuffles that take them from a register. */
#define KEEP_IN_MEMORY(x) __asm__("" : "+m"(x))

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
    __asm__ volatile("yield");
#endif
}

/* ---- Reductions ---- */

INLINE f32x8 fold8(vf x) {
#ifdef HAVE_AVX512
    return (f32x8)_mm512_castps512_ps256(x) + (f32x8)_mm512_extractf64x4_pd((__m512d)x, 1);
#else
    return x;
#endif
}

INLINE float sum8(f32x8 x) {
    x += SHUFFLE8(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
    x += SHUFFLE8(x, x, 2, 3, 0, 1, 6, 7, 4, 5);
    return x[0] + x[1];
}

INLINE float vsum(vf x) { return sum8(fold8(x)); }

INLINE float largest(vf x) {
#ifdef HAVE_AVX512
    return _mm512_reduce_max_ps(x);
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
    f32x8 a = add_pairs(add_pairs(x[0], x[1]), add_pairs(x[2], x[3]));
    f32x8 b = add_pairs(add_pairs(x[4], x[5]), add_pairs(x[6], x[7]));
    return SHUFFLE8(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE8(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
}

/* ---- Conversions ---- */

INLINE f32x8 halves8(u16x8 h) {
#ifdef HAVE_AVX2
    return _mm256_cvtph_ps((__m128i)h);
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
#else
    return halves8(h);
#endif
}

INLINE vf brain_floats(vh h) {
#if defined(HAVE_AVX512)
    return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)h), 16);
#elif defined(HAVE_AVX2)
    return (vf)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)h), 16);
#else
    return (vf)(CONVERT(h, u32x8) << 16);
#endif
}

/* Rounds to nearest even, and saturates instead of overflowing. */
INLINE uint16_t to_half(float x) {
    x = x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x;
#ifdef HAVE_AVX2
    return _cvtss_sh(x, 0);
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
#else
    return CONVERT(LOAD(u8x8, &bytes), f32x8);
#endif
}

INLINE f32x8 signed_bytes8(const uint8_t *p) {
#ifdef HAVE_AVX2
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
#else
    return CONVERT(LOAD(i8x8, p), f32x8);
#endif
}

/* The low byte of each lane. */
INLINE void store_bytes(int8_t *out, vi x) {
#if defined(HAVE_AVX512)
    STORE(out, _mm512_cvtepi32_epi8((__m512i)x));
#elif defined(HAVE_AVX2)
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((__m128i *)out, _mm_packs_epi16(words, words));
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

INLINE void store_floats(float *p, vf x, int count) {
    if (__builtin_expect(count >= LANES, 1)) STORE(p, x);
    else for (int lane = 0; lane < count; lane++) p[lane] = x[lane];
}

/* ---- Integer dot products ---- */

#if defined(HAVE_AVX2) && !defined(HAVE_AVX512) && !defined(__AVXVNNI__)
#define DOT_SATURATES 1 /* the unsigned bytes must not exceed 128 */
#endif

/* Adds to each lane the dot product of its four unsigned bytes in `w` and four signed bytes in `x`. */
INLINE i32x8 dot8(i32x8 sum, u32x8 w, i32x8 x) {
#if defined(HAVE_AVX512)
    return (i32x8)_mm256_dpbusd_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
#elif defined(DOT_SATURATES)
    return sum + (i32x8)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)w, (__m256i)x), _mm256_set1_epi16(1));
#elif defined(HAVE_AVX2)
    return (i32x8)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
#else
    i32x8 even = (i32x8)((i16x16)(w & 0x00FF00FF) * ((i16x16)((u32x8)x << 8) >> 8));
    i32x8 odd = (i32x8)((i16x16)(w >> 8 & 0x00FF00FF) * ((i16x16)x >> 8));
    return sum + ((i32x8)((u32x8)even << 16) >> 16) + (even >> 16) + ((i32x8)((u32x8)odd << 16) >> 16) + (odd >> 16);
#endif
}

/* The same for weights of a format whose `is_signed` is set, which only a saturating dot product needs. */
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
#else
    return dot8_as(is_signed, sum, (u32x8)w, x);
#endif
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
