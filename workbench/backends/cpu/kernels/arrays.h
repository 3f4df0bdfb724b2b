/* Loads and stores of F32, F16 and BF16 arrays, for the array kernels. */
#pragma once

#include "array_args.h"
#include "formats.h"
#include "pool.h"

#define TASK_NUMBERS 4096

INLINE vi choose_bits(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }

/* Both round to nearest even, and overflow to infinity. */
INLINE vh round_to_halves(vf x) {
#if defined(HAVE_AVX512)
    return (vh)_mm512_cvtps_ph(x, 0);
#elif defined(HAVE_AVX2)
    return (vh)_mm256_cvtps_ph(x, 0);
#else
    vi none = {0}, size = (vi)x & 0x7FFFFFFF;
    vi normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    vi tiny = (vi)((vf)size + 0.5f) - (vi)splat(0.5f); /* the last bit of 0.5f is worth the smallest half */
    vi bits = choose_bits(size < 113 << 23, tiny, choose_bits(normal > 0x7C00, none + 0x7C00, normal));
    return CONVERT(choose_bits(size > 0x7F800000, none + 0x7E00, bits) | ((vi)x >> 16 & 0x8000), vh);
#endif
}

INLINE vh round_to_brain_floats(vf x) {
    vi size = (vi)x & 0x7FFFFFFF;
    size = choose_bits(size > 0x7F800000, (vi){0} + 0x7FC00000, size); /* rounding must not carry out of a NaN */
    return CONVERT((size + 0x7FFF + (size >> 16 & 1)) >> 16 | ((vi)x >> 16 & 0x8000), vh);
}

/* The first `count` lanes, to numbers `at` onwards. */
INLINE void store_numbers(int type, void *data, size_t at, vf x, int count) {
    if (type == F32) return store_floats((float *)data + at, x, count);
    vh words = type == F16 ? round_to_halves(x) : round_to_brain_floats(x);
    uint16_t *p = (uint16_t *)data + at;
    if (__builtin_expect(count >= LANES, 1)) STORE(p, words);
    else for (int lane = 0; lane < count; lane++) p[lane] = words[lane];
}

INLINE float load_number(int type, const void *data, size_t at) {
    if (type == F32) return ((const float *)data)[at];
    vh words = {((const uint16_t *)data)[at]};
    return (type == F16 ? halves(words) : brain_floats(words))[0];
}

INLINE void convert_numbers(int in_type, const void *in, size_t from, int out_type, void *out, size_t to, int count) {
    for (int i = 0; i < count; i += LANES)
        store_numbers(out_type, out, to + i, load_dense(in_type, in, from + i, count - i), count - i);
}

/* The first `count` lanes of `x`, and `rest` in the others. */
INLINE vf first_lanes(vf x, int count, float rest) {
    if (__builtin_expect(count < LANES, 0))
        for (int lane = count; lane < LANES; lane++) x[lane] = rest;
    return x;
}

INLINE void prefetch_numbers(int type, const void *data, size_t at) {
    __builtin_prefetch((const char *)data + at * (type == F32 ? 4 : 2) + 4096, 0, 2);
}
