// One decoder per weight format. Matvec, matmul and gather share them.
//
// Most GGUF blocks are not a multiple of 16 bytes long. On upload each is cut in two: the tensor is stored
// as all the 16-byte-aligned bodies, then all the remaining side bytes (see layout.py). The bytes and
// their count are those of the file; the gain is that every load is 16 bytes wide.
//
// A thread loads a unit of GROUPS groups, each 32 weights, as `Raw`, and decodes it later, so that loads
// can be issued early. A weight is scale * q - min.
#pragma once

#include "common.cuh"

constexpr int GROUP = 32;

struct Group {
    u32 q[8];
    float scale[2];  // of the first and second 16 weights; they differ only in SPLIT formats
    float min[2];    // likewise; the second is read only in SPLIT formats
};

struct Row {
    const u8 *body, *side;
};

template <class F> DEVICE Row row_of(const void *data, int rows, int columns, int row) {
    u64 blocks = columns / F::BLOCK;
    const u8 *start = (const u8 *)data;
    return {start + row * blocks * F::BODY, start + rows * blocks * F::BODY + row * blocks * F::SIDE};
}

DEVICE uint4 load16(const u8 *p) { return __ldg((const uint4 *)p); }
DEVICE u32 load2(const u8 *p) { return __ldg((const u16 *)p); }
DEVICE u32 word(const uint4 (&v)[2], int i) { return word(v[i / 4], i % 4); }

template <int WEIGHTS, int BODY_BYTES, int SIDE_BYTES, int UNIT_GROUPS> struct Blocks {
    static constexpr int BLOCK = WEIGHTS, BODY = BODY_BYTES, SIDE = SIDE_BYTES, GROUPS = UNIT_GROUPS;
    static constexpr bool DENSE = false, SIGNED = false, SPLIT = false;  // signed formats have no min
    static DEVICE int group(int unit, int i) { return unit * GROUPS + i; }
    static DEVICE int unit_of(int group) { return group / GROUPS; }
    static DEVICE int index_of(int group) { return group % GROUPS; }
};

template <Format> struct Codec;

// Body: 32 signed bytes. Side: f16 scale.
template <> struct Codec<Q8_0> : Blocks<32, 32, 2, 1> {
    static constexpr bool SIGNED = true;
    struct Raw {
        uint4 q[2];
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        return {{load16(row.body + 32 * unit), load16(row.body + 32 * unit + 16)}, load2(row.side + 2 * unit)};
    }
    static DEVICE Group decode(const Raw &raw, int, int) {
        Group g = {{}, {from_half(raw.scale), from_half(raw.scale)}, 0};
        UNROLL for (int i = 0; i < 8; i++) g.q[i] = word(raw.q, i);
        return g;
    }
};

// Body: 16 bytes of nibbles, low ones first. Side: f16 scale, [f16 offset], [32 fifth bits].
template <int BITS, bool OFFSET> struct SmallBlocks : Blocks<32, 16, 2 + 2 * OFFSET + 4 * (BITS - 4), 1> {
    struct Raw {
        uint4 q;
        u32 scale, offset, fifth_low, fifth_high;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *side = row.side + SmallBlocks::SIDE * unit, *fifth = side + 2 + 2 * OFFSET;
        return {load16(row.body + 16 * unit), load2(side), OFFSET ? load2(side + 2) : 0,
                BITS == 5 ? load2(fifth) : 0, BITS == 5 ? load2(fifth + 2) : 0};
    }
    static DEVICE Group decode(const Raw &raw, int, int) {
        float scale = from_half(raw.scale);
        Group g = {{}, {scale, scale}, OFFSET ? -from_half(raw.offset) : scale * (1 << (BITS - 1))};
        UNROLL for (int i = 0; i < 8; i++) {
            u32 four_bits = (i < 4 ? raw.fifth_low : raw.fifth_high) >> (i % 4 * 4) & 0xF;
            g.q[i] = (word(raw.q, i % 4) >> (i / 4 * 4) & BYTES(0x0F)) | (four_bits * 0x02040810 & BYTES(0x10));
        }
        return g;
    }
};
template <> struct Codec<Q4_0> : SmallBlocks<4, false> {};
template <> struct Codec<Q4_1> : SmallBlocks<4, true> {};
template <> struct Codec<Q5_0> : SmallBlocks<5, false> {};
template <> struct Codec<Q5_1> : SmallBlocks<5, true> {};

// Body: f16 scale, f16 min, three words of 6-bit factors, [32 bytes of fifth bits], 128 bytes of nibbles.
// A unit is 32 of those bytes: one group in the low nibbles and one in the high.
template <int BITS> struct KBlocks : Blocks<256, BITS == 5 ? 176 : 144, 0, 2> {
    struct Raw {
        uint4 head, q[2], fifth[2];
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *block = row.body + unit / 4 * KBlocks::BODY, *q = block + KBlocks::BODY - 128 + unit % 4 * 32;
        Raw raw = {load16(block), {load16(q), load16(q + 16)}};
        if (BITS == 5) raw.fifth[0] = load16(block + 16), raw.fifth[1] = load16(block + 32);
        return raw;
    }
    static DEVICE Group decode(const Raw &raw, int unit, int index) {
        // Groups 0-3 have their factors in the low 6 bits of two words. Those of groups 4-7 are a nibble
        // of the third word under the top 2 bits of the same two.
        u32 scales = raw.head.y, mins = raw.head.z;
        if (unit & 2) {
            scales = (raw.head.w & BYTES(0x0F)) | (scales >> 2 & BYTES(0x30));
            mins = (raw.head.w >> 4 & BYTES(0x0F)) | (mins >> 2 & BYTES(0x30));
        }
        int shift = (unit & 1) * 16 + index * 8;
        float scale = from_half(raw.head.x) * (scales >> shift & 0x3F);
        if (BITS == 4 && index) scale /= 16;  // the high nibbles stay where they are
        Group g = {{}, {scale, scale}, from_half(raw.head.x >> 16) * (mins >> shift & 0x3F)};
        UNROLL for (int i = 0; i < 8; i++)
            g.q[i] = BITS == 4 ? word(raw.q, i) & BYTES(0x0F) << 4 * index
                               : (word(raw.q, i) >> 4 * index & BYTES(0x0F)) |
                                     (word(raw.fifth, i) >> (unit % 4 * 2 + index) & BYTES(1)) << 4;
        return g;
    }
};
template <> struct Codec<Q4_K> : KBlocks<4> {};
template <> struct Codec<Q5_K> : KBlocks<5> {};

// Body: 128 bytes of nibbles, 64 of bit pairs, 16 signed factors. Side: f16 scale. Within each half block,
// groups 0 and 2 share 32 bytes of nibbles, as do 1 and 3.
template <> struct Codec<Q6_K> : Blocks<256, 208, 2, 2> {
    static constexpr bool SIGNED = true, SPLIT = true;
    struct Raw {
        uint4 low[2], high[2];
        uint2 factors;
        u32 scale;
    };
    static DEVICE int group(int unit, int i) { return unit / 2 * 4 + unit % 2 + 2 * i; }
    static DEVICE int unit_of(int group) { return group / 4 * 2 + group % 2; }
    static DEVICE int index_of(int group) { return group / 2 % 2; }
    static DEVICE Raw load(Row row, int unit) {
        const u8 *block = row.body + unit / 4 * BODY, *low = block + unit % 4 * 32;
        int half = unit / 2 % 2;
        return {{load16(low), load16(low + 16)},
                {load16(block + 128 + 32 * half), load16(block + 144 + 32 * half)},
                __ldg((const uint2 *)(block + 192) + half), load2(row.side + unit / 4 * 2)};
    }
    static DEVICE Group decode(const Raw &raw, int unit, int index) {
        // With the 6 bits at the top of a byte and the first flipped, the signed byte is 4 * (q - 32).
        u32 factors = (index ? raw.factors.y : raw.factors.x) >> unit % 2 * 16;
        float scale = from_half(raw.scale) / 4;
        Group g = {{}, {scale * (signed char)factors, scale * (signed char)(factors >> 8)}, 0};
        UNROLL for (int i = 0; i < 8; i++) {
            u32 low = index ? word(raw.low, i) >> 2 : word(raw.low, i) << 2;
            u32 high = word(raw.high, i) << (6 - 4 * index - unit % 2 * 2);
            g.q[i] = (low & BYTES(0x3C)) | ((high & BYTES(0xC0)) ^ BYTES(0x80));
        }
        return g;
    }
};

// The 32 weights of a group. A byte in the mantissa of 2^23 converts faster than by instruction.
template <class F> DEVICE void dequantise(const typename F::Raw &raw, int group, float out[GROUP]) {
    Group g = F::decode(raw, F::unit_of(group), F::index_of(group));
    UNROLL for (int i = 0; i < GROUP; i++) {
        u32 bytes = F::SIGNED ? g.q[i / 4] ^ BYTES(0x80) : g.q[i / 4];
        float q = __uint_as_float(__byte_perm(bytes, 0x4B000000, 0x7440 + i % 4)) - (F::SIGNED ? 8388736.f : 8388608.f);
        out[i] = g.scale[i / 16] * q - g.min[F::SPLIT ? i / 16 : 0];
    }
}

// Dense formats. `load` takes 8 weights and needs rows that are a multiple of 8 long; `at` takes any one.
template <Format FORMAT> struct Dense {
    static constexpr int BLOCK = 1, BODY = FORMAT == F32 ? 4 : 2, SIDE = 0;
    static constexpr bool DENSE = true;
    struct Raw {
        uint4 bits[BODY / 2];
    };
    static DEVICE float widen(u32 bits) { return FORMAT == F16 ? from_half(bits) : __uint_as_float(bits << 16); }
    static DEVICE float at(Row row, int i) {
        return FORMAT == F32 ? __ldg((const float *)row.body + i) : widen(load2(row.body + 2 * i));
    }
    static DEVICE Raw load(Row row, int first) {
        Raw raw;
        UNROLL for (int i = 0; i < BODY / 2; i++) raw.bits[i] = load16(row.body + first * BODY + 16 * i);
        return raw;
    }
    static DEVICE float get(const Raw &raw, int i) {
        if constexpr (FORMAT == F32) return __uint_as_float(word(raw.bits, i));
        else return widen(word(raw.bits[0], i / 2) >> i % 2 * 16);
    }
};
template <> struct Codec<F32> : Dense<F32> {};
template <> struct Codec<F16> : Dense<F16> {};
template <> struct Codec<BF16> : Dense<BF16> {};
