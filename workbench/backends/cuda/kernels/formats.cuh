// One decoder per weight format. Matvec, matmul and gather share them. codec.cuh says what a decoder does.
#pragma once

#include "iq_formats.cuh"
#include "k_formats.cuh"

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

// Body: 64 bit pairs that stand for -1, 0, 1 and 2, in order. Side: f16 scale.
template <> struct Codec<Q2_0> : Blocks<64, 16, 2, 2> {
    static constexpr bool SIGNED = true;
    struct Raw {
        uint4 q;
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) { return {load16(row.body + 16 * unit), load2(row.side + 2 * unit)}; }
    static DEVICE Group decode(const Raw &raw, int, int index) {
        constexpr u32 LEVELS = 0x020100FF;
        Group g = scaled(from_half(raw.scale));
        UNROLL for (int i = 0; i < 4; i++) {
            u32 eight = word(raw.q, 2 * index + i / 2) >> i % 2 * 16;
            u32 even = __byte_perm(LEVELS, 0, eight & 0x3333), odd = __byte_perm(LEVELS, 0, eight >> 2 & 0x3333);
            g.q[2 * i] = __byte_perm(even, odd, 0x5140), g.q[2 * i + 1] = __byte_perm(even, odd, 0x7362);
        }
        return g;
    }
};

// Byte i is bit i of `bits`.
DEVICE u32 bits_as_bytes(u32 bits) { return (bits & 15) * 0x00204081 & BYTES(1); }

// Body: 128 bits that stand for -1 and 1, in order. Side: f16 scale. A unit is half a block.
template <> struct Codec<Q1_0> : Blocks<128, 16, 2, 2> {
    struct Raw {
        uint2 q;
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) { return {load8(row.body + 8 * unit), load2(row.side + unit / 2 * SIDE)}; }
    static DEVICE Group decode(const Raw &raw, int, int index) {
        Group g = scaled(2 * from_half(raw.scale));
        g.min[0] = from_half(raw.scale);
        UNROLL for (int i = 0; i < 8; i++) g.q[i] = bits_as_bytes(word(raw.q, index) >> 4 * i);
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

// A sign, 4 bits of exponent and 3 of mantissa. All ones after the sign is NaN, and there is no infinity.
template <> struct Codec<F8_E4M3> {
    static constexpr int BLOCK = 1, BODY = 1, SIDE = 0;
    static constexpr bool DENSE = true;
    struct Raw {
        uint2 bits;
    };
    // One of the two numbers in the low 16 bits of `pair`. Asking for both converts them together.
    static DEVICE float widen(u32 pair, int which) {
#if ARCH >= 900
        u32 halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)pair));
        return from_half(halves >> 16 * which);
#else
        // In the place of an f16's bits they are 256 times too small. Only a NaN carries into the fifth exponent bit.
        u32 raised = __byte_perm(pair, 0, 0x1404), sizes = raised >> 1 & 0x3F803F80;
        u32 halves = (raised & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000);
        return from_half(halves >> 16 * which) * 256;
#endif
    }
    static DEVICE float at(Row row, int i) { return widen(load1(row.body + i), 0); }
    static DEVICE Raw load(Row row, int first) { return {load8(row.body + first)}; }
    static DEVICE float get(const Raw &raw, int i) { return widen(word(raw.bits, i / 4) >> (i / 2 % 2 * 16), i % 2); }
};
