// The K formats: blocks of 256 evenly spaced weights, with a small factor for each 16 or 32.
#pragma once

#include "codec.cuh"

// Body: 16 bytes with a factor of the scale under one of the min, 64 bytes of bit pairs, of which each 32
// serve four groups. Side: f16 scale, f16 min.
template <> struct Codec<Q2_K> : Blocks<256, 80, 4, 2> {
    static constexpr bool SPLIT = true;
    struct Raw {
        uint4 pairs[2];
        u32 factors, scale_and_min;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *block = row.body + unit / 4 * BODY, *pairs = block + 16 + unit / 2 % 2 * 32;
        return {{load16(pairs), load16(pairs + 16)}, load4(block + unit % 4 * 4), load4(row.side + unit / 4 * SIDE)};
    }
    static DEVICE Group decode(const Raw &raw, int unit, int index) {
        u32 factors = raw.factors >> 16 * index;
        float scale = from_half(raw.scale_and_min), min = from_half(raw.scale_and_min >> 16);
        if (index) scale /= 4;  // the second group's bits stay above the first's
        Group g = {{}, {scale * (factors & 15), scale * (factors >> 8 & 15)}, {min * (factors >> 4 & 15), min * (factors >> 12 & 15)}};
        UNROLL for (int i = 0; i < 8; i++) g.q[i] = word(raw.pairs, i) >> unit % 2 * 4 & BYTES(3) << 2 * index;
        return g;
    }
};

// Body: 32 bytes of third bits, 64 of bit pairs as in Q2_K. Side: 16 factors as 8 bytes of nibbles and 4 of
// their top two bits, f16 scale. Weights centre on 4 and factors on 32. A unit is half a block.
template <> struct Codec<Q3_K> : Blocks<256, 96, 14, 4> {
    static constexpr bool SIGNED = true, SPLIT = true, BULKY = true;
    struct Raw {
        uint4 third[2], pairs[2], low;  // a word of `low` or `top` has 16 bits, for a group's two factors
        uint2 top;
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *block = row.body + unit / 2 * BODY, *pairs = block + 32 + unit % 2 * 32;
        const u8 *side = row.side + unit / 2 * SIDE;
        return {{load16(block), load16(block + 16)}, {load16(pairs), load16(pairs + 16)},
                {load2(side), load2(side + 2), load2(side + 4), load2(side + 6)}, load2x2(side + 8), load2(side + 12)};
    }
    static DEVICE Group decode(const Raw &raw, int unit, int index) {
        // With the 3 bits at the top of a byte and the first flipped, the signed byte is 32 * (q - 4).
        int half = unit % 2;
        int factors = (word(raw.low, index) >> 4 * half & 0x0F0F) | (word(raw.top, index % 2) >> (4 * half + index / 2 * 2) & 0x0303) << 4;
        float scale = from_half(raw.scale) / 32;
        Group g = {{}, {scale * ((factors & 63) - 32), scale * ((factors >> 8) - 32)}, 0};
        UNROLL for (int i = 0; i < 8; i++) {
            u32 pairs = index < 3 ? word(raw.pairs, i) << (5 - 2 * index) : word(raw.pairs, i) >> 1;
            u32 third = word(raw.third, i) >> 4 * half << (7 - index);
            g.q[i] = (pairs & BYTES(0x60)) | masked_and_flipped(third, BYTES(0x80), BYTES(0x80));
        }
        return g;
    }
};

// Body: f16 scale, f16 min, three words of 6-bit factors, [32 bytes of fifth bits], 128 bytes of nibbles.
// A unit is 32 of those bytes: one group in the low nibbles and one in the high.
template <int BITS> struct KBlocks : Blocks<256, BITS == 5 ? 176 : 144, 0, 2> {
    static constexpr bool BULKY = BITS == 5;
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
    static constexpr bool SIGNED = true, SPLIT = true, BULKY = true;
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
                load8(block + 192 + 8 * half), load2(row.side + unit / 4 * 2)};
    }
    static DEVICE Group decode(const Raw &raw, int unit, int index) {
        // With the 6 bits at the top of a byte and the first flipped, the signed byte is 4 * (q - 32).
        u32 factors = (index ? raw.factors.y : raw.factors.x) >> unit % 2 * 16;
        float scale = from_half(raw.scale) / 4;
        Group g = {{}, {scale * (signed char)factors, scale * (signed char)(factors >> 8)}, 0};
        UNROLL for (int i = 0; i < 8; i++) {
            u32 low = index ? word(raw.low, i) >> 2 : word(raw.low, i) << 2;
            u32 high = word(raw.high, i) << (6 - 4 * index - unit % 2 * 2);
            g.q[i] = (low & BYTES(0x3C)) | masked_and_flipped(high, BYTES(0xC0), BYTES(0x80));
        }
        return g;
    }
};

// Body: 256 signed bytes, 16 sums of them that only activations have a use for. Side: f32 scale.
template <> struct Codec<Q8_K> : Blocks<256, 288, 4, 1> {
    static constexpr bool SIGNED = true;
    struct Raw {
        uint4 q[2];
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *q = row.body + unit / 8 * BODY + unit % 8 * 32;
        return {{load16(q), load16(q + 16)}, load4(row.side + unit / 8 * SIDE)};
    }
    static DEVICE Group decode(const Raw &raw, int, int) {
        Group g = scaled(__uint_as_float(raw.scale));
        UNROLL for (int i = 0; i < 8; i++) g.q[i] = word(raw.q, i);
        return g;
    }
};
