/* Rows of a KV cache. See Cache in args.h. */
#pragma once

#include <math.h>

#include "args.h"
#include "simd.h"

VECTOR(lane_bytes, uint32_t, LANES); /* a byte for each lane, as words, which shift faster */

/* Runs `statement` with `type` as the constant TYPE. */
#define WITH_CACHE_TYPE(type, statement)                                   \
    switch ((CacheType)(type)) {                                           \
    case CACHE_F16: { enum { TYPE = CACHE_F16 }; statement; break; }       \
    case CACHE_BF16: { enum { TYPE = CACHE_BF16 }; statement; break; }     \
    case CACHE_Q8_0: { enum { TYPE = CACHE_Q8_0 }; statement; break; }     \
    case CACHE_Q4_0: { enum { TYPE = CACHE_Q4_0 }; statement; break; }     \
    }

/* Of `count` numbers, without their scales. */
INLINE size_t cache_bytes(int type, size_t count) { return type == CACHE_Q4_0 ? count / 2 : type == CACHE_Q8_0 ? count : 2 * count; }

INLINE uint16_t to_brain_float(float x) {
    uint32_t bits = LOAD(uint32_t, &x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* The number of the largest size becomes 127 or -127 in q8_0, and -8 in q4_0. */
INLINE void store_group(const Cache *c, size_t at, const float *x) {
    float top = 0;
    for (int d = 0; d < KV_GROUP; d++) top = fabsf(x[d]) > fabsf(top) ? x[d] : top;
    float steps = c->type == CACHE_Q4_0 ? -8 : copysignf(127, top), inverse = fabsf(top) > 1e-30f ? steps / top : 0;
    uint8_t *out = (uint8_t *)c->data + cache_bytes(c->type, at);
    c->scales[at / KV_GROUP] = to_half(top / steps);
    if (c->type == CACHE_Q8_0) {
        for (int d = 0; d < KV_GROUP; d++) out[d] = lrintf(x[d] * inverse);
        return;
    }
    for (int d = 0; d < KV_GROUP / 2; d++)
        out[d] = min_int(lrintf(x[d] * inverse) + 8, 15) | min_int(lrintf(x[d + KV_GROUP / 2] * inverse) + 8, 15) << 4;
}

static inline void store_row(const Cache *c, size_t slot, int size, const float *x) {
    uint16_t *words = c->data;
    if (c->scales) for (int d = 0; d < size; d += KV_GROUP) store_group(c, slot * size + d, x + d);
    else if (c->type == CACHE_BF16) for (int d = 0; d < size; d++) words[slot * size + d] = to_brain_float(x[d]);
    else for (int d = 0; d < size; d++) words[slot * size + d] = to_half(x[d]);
}

/* `count` numbers, LANES at most, from index `at` of the whole cache. */
INLINE vf load_cache(int type, const Cache *c, size_t at, int count) {
    if (type == CACHE_F16) return halves(load_words((const uint16_t *)c->data + at, count));
    if (type == CACHE_BF16) return brain_floats(load_words((const uint16_t *)c->data + at, count));
    const uint8_t *bytes = c->data;
    vf scale = halves(c->scales[at / KV_GROUP] + (vh){0});
    if (type == CACHE_Q8_0) return scale * signed_bytes(bytes + at);
    lane_bytes steps = LOAD(lane_bytes, bytes + at / KV_GROUP * 16 + at % 16) >> (int)(at / 16 % 2 * 4) & BYTES(15);
    return scale * (signed_bytes((const uint8_t *)&steps) - 8);
}

static inline void load_row(const Cache *c, size_t slot, int size, float *out) {
    WITH_CACHE_TYPE(c->type, for (int d = 0; d < size; d += LANES) store_floats(out + d, load_cache(TYPE, c, slot * size + d, size - d), size - d))
}

/* Requests the memory of `count` numbers at `*ahead`, and moves on. */
INLINE void prefetch_next(int type, const char **ahead, int count) {
    int bytes = cache_bytes(type, count);
    UNROLL for (int i = 0; i < bytes; i += 64) __builtin_prefetch(*ahead + i, 0, 2);
    *ahead += bytes;
}

INLINE char *row_address(const Cache *c, size_t slot) { return (char *)c->data + cache_bytes(c->type, slot * c->stride); }

/* Between caches of one type and stride. */
INLINE void copy_row(const Cache *from, size_t slot, const Cache *to, size_t new_slot) {
    int groups = from->stride / KV_GROUP;
    memcpy(row_address(to, new_slot), row_address(from, slot), cache_bytes(from->type, from->stride));
    if (from->scales) memcpy(to->scales + new_slot * groups, from->scales + slot * groups, groups * sizeof *to->scales);
}
