// The formats that look their weights up: one of 16 values per nibble, or a point of a grid per 4 or 8.
#pragma once

#include "codec.cuh"

#define TABLE static __device__ const
#include "tables.h"

// ---- 16 values ----

// The group whose weights are the `values` that 16 bytes of nibbles pick, low nibbles first. The table is
// indexed by constants alone, so it becomes operands. A permutation picks among 8 bytes: two look in the
// halves of the table, and a third chooses between them.
DEVICE Group pick_values(const u32 (&values)[4], const uint4 &nibbles, float scale) {
    Group g = scaled(scale);
    UNROLL for (int i = 0; i < 4; i++) {
        u32 within = word(nibbles, i) & 0x77777777, picked[2];
        u32 which = masked_and_flipped(word(nibbles, i) >> 1, 0x44444444, 0x32103210);
        UNROLL for (int n = 0; n < 2; n++)
            picked[n] = pick_bytes(pick_bytes(values[0], values[1], within >> 16 * n),
                                   pick_bytes(values[2], values[3], within >> 16 * n), which >> 16 * n);
        g.q[i] = __byte_perm(picked[0], picked[1], 0x6420);
        g.q[i + 4] = __byte_perm(picked[0], picked[1], 0x7531);
    }
    return g;
}

// Body: 16 bytes of nibbles. Side: f16 scale.
template <> struct Codec<IQ4_NL> : Blocks<32, 16, 2, 1> {
    static constexpr bool SIGNED = true;
    struct Raw {
        uint4 q;
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) { return {load16(row.body + 16 * unit), load2(row.side + 2 * unit)}; }
    static DEVICE Group decode(const Raw &raw, int, int) { return pick_values(IQ4_VALUES, raw.q, from_half(raw.scale)); }
};

// Body: 128 bytes of nibbles. Side: f16 scale, 8 factors as 2 bytes of top bit pairs and 4 of nibbles.
// Factors centre on 32.
template <> struct Codec<IQ4_XS> : Blocks<256, 128, 8, 1> {
    static constexpr bool SIGNED = true;
    struct Raw {
        uint4 q;
        uint2 side;
    };
    static DEVICE Raw load(Row row, int unit) { return {load16(row.body + 16 * unit), load8(row.side + unit / 8 * SIDE)}; }
    static DEVICE Group decode(const Raw &raw, int unit, int) {
        int factor = (raw.side.x >> (16 + unit % 8 * 2) & 3) << 4 | (raw.side.y >> unit % 8 * 4 & 15);
        return pick_values(IQ4_VALUES, raw.q, from_half(raw.side.x) * (factor - 32));
    }
};

// Body: 16 bytes of nibbles. Side: a byte e for the scale 2^(e - 128), which is subnormal below e = 2.
template <> struct Codec<MXFP4> : Blocks<32, 16, 1, 1> {
    static constexpr bool SIGNED = true;
    struct Raw {
        uint4 q;
        u32 e;
    };
    static DEVICE Raw load(Row row, int unit) { return {load16(row.body + 16 * unit), load1(row.side + unit)}; }
    static DEVICE Group decode(const Raw &raw, int, int) {
        return pick_values(FP4_VALUES, raw.q, __uint_as_float(raw.e < 2 ? (raw.e + 1) << 21 : (raw.e - 1) << 23));
    }
};

// An unsigned E4M3 number, halved because the table's values are doubled. As in llama.cpp, NaN counts as zero.
DEVICE float nvfp4_scale(u32 byte) { return byte == 0x7F ? 0 : from_half((byte & 0x7F) << 7) * 128; }

// Body: 8 bytes of nibbles for each 16 weights, low ones first. Side: an E4M3 scale for each 16.
template <> struct Codec<NVFP4> : Blocks<64, 32, 4, 1> {
    static constexpr bool SIGNED = true, SPLIT = true;
    struct Raw {
        uint4 q;
        u32 scales;
    };
    static DEVICE Raw load(Row row, int unit) { return {load16(row.body + 16 * unit), load2(row.side + 2 * unit)}; }
    static DEVICE Group decode(const Raw &raw, int, int) {
        Group picked = pick_values(FP4_VALUES, raw.q, 0), g = scaled(nvfp4_scale(raw.scales & 0xFF), nvfp4_scale(raw.scales >> 8));
        UNROLL for (int i = 0; i < 8; i++) {
            int run = i / 4, is_high = i / 2 % 2;
            g.q[i] = picked.q[4 * is_high + 2 * run + i % 2];
        }
        return g;
    }
};

// ---- Grids of sizes, with a sign for each weight ----

// A unit is a quarter of a block. A decoder may be given a copy of its GRID in faster memory.
template <int BODY_BYTES, int SIDE_BYTES, bool IS_SPLIT, class P, int N, const P (&GRID)[N]>
struct GridBlocks : Blocks<256, BODY_BYTES, SIDE_BYTES, 2> {
    static constexpr bool SIGNED = true, SPLIT = IS_SPLIT, HAS_GRID = true;
    static constexpr int POINTS = N;
    typedef P Point;
    static DEVICE const Point *points() { return GRID; }
    static DEVICE const u8 *body_of(Row row, int unit) { return row.body + unit / 4 * BODY_BYTES; }
    static DEVICE const u8 *side_of(Row row, int unit) { return row.side + unit / 4 * SIDE_BYTES; }
};

DEVICE u32 byte_of(u32 bytes, int i) { return bytes >> 8 * i & 0xFF; }

// The factors of these formats are odd: n stands for 2n + 1 units.
DEVICE float odd_times(float unit, u32 n) { return unit * (2 * n + 1); }

// Negates byte i where bit i of the low or high nibble of `signs` is set. No size is zero, so every byte borrows one.
DEVICE u32 with_signs(u32 sizes, u32 signs, bool is_high) {
    u32 negative = spread_top_bits(is_high ? (signs & 0xF0) * 0x01020408 : (signs & 0x0F) * 0x10204080);
    return (sizes & ~negative) | ((0x01010100 - sizes) & negative);
}

// Sets weights 8i to 8i + 7.
DEVICE void set_eight(Group &g, int i, u32 first, u32 second, u32 signs) {
    g.q[2 * i] = with_signs(first, signs, false), g.q[2 * i + 1] = with_signs(second, signs, true);
}
DEVICE void set_eight(Group &g, int i, u64 sizes, u32 signs) { set_eight(g, i, (u32)sizes, (u32)(sizes >> 32), signs); }

// The low 7 bits are signs; the eighth makes the number of negative weights even.
DEVICE u32 even_signs(u32 bits) { return (bits & 127) | __popc(bits & 127) << 7; }

// Body: 64 indices, then a word per group with four times 7 signs under a 4-bit factor. Side: f16 scale.
template <> struct Codec<IQ3_XXS> : GridBlocks<96, 2, false, u32, 256, IQ3_XXS_GRID> {
    struct Raw {
        uint4 indices;
        uint2 rest;
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *body = body_of(row, unit);
        return {load16(body + unit % 4 * 16), load8(body + 64 + unit % 4 * 8), load2(side_of(row, unit))};
    }
    static DEVICE Group decode(const Raw &raw, int, int index, const Point *grid = points()) {
        u32 rest = word(raw.rest, index);
        Group g = scaled(odd_times(from_half(raw.scale) / 4, rest >> 28));
        UNROLL for (int i = 0; i < 4; i++) {
            u32 two = word(raw.indices, 2 * index + i / 2) >> i % 2 * 16;
            set_eight(g, i, grid[byte_of(two, 0)], grid[byte_of(two, 1)], even_signs(rest >> 7 * i));
        }
        return g;
    }
};

// Body: 64 indices. Side: f16 scale, 8 bytes of the indices' ninth bits, 32 of signs, 8 nibbles of factors.
template <> struct Codec<IQ3_S> : GridBlocks<64, 46, false, u32, 512, IQ3_S_GRID> {
    struct Raw {
        uint4 indices;
        uint2 signs[2];
        u32 ninth, factors, scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *side = side_of(row, unit), *signs = side + 10 + unit % 4 * 8;
        return {load16(row.body + 16 * unit), {load2x2(signs), load2x2(signs + 4)},
                load2(side + 2 + unit % 4 * 2), load1(side + 42 + unit % 4), load2(side)};
    }
    static DEVICE Group decode(const Raw &raw, int, int index, const Point *grid = points()) {
        Group g = scaled(odd_times(from_half(raw.scale), raw.factors >> 4 * index & 15));
        UNROLL for (int i = 0; i < 8; i++) {
            u32 at = byte_of(word(raw.indices, 2 * index + i / 4), i % 4) | (raw.ninth >> (8 * index + i) & 1) << 8;
            g.q[i] = with_signs(grid[at], word(index ? raw.signs[1] : raw.signs[0], i / 4) >> i % 4 / 2 * 8, i % 2);
        }
        return g;
    }
};

// Body: for each group 4 indices and a word as in IQ3_XXS. Side: f16 scale.
template <> struct Codec<IQ2_XXS> : GridBlocks<64, 2, false, u64, 256, IQ2_XXS_GRID> {
    struct Raw {
        uint4 q;
        u32 scale;
    };
    static DEVICE Raw load(Row row, int unit) { return {load16(row.body + 16 * unit), load2(side_of(row, unit))}; }
    static DEVICE Group decode(const Raw &raw, int, int index, const Point *grid = points()) {
        u32 indices = word(raw.q, 2 * index), rest = word(raw.q, 2 * index + 1);
        Group g = scaled(odd_times(from_half(raw.scale) / 8, rest >> 28));
        UNROLL for (int i = 0; i < 4; i++) set_eight(g, i, grid[byte_of(indices, i)], even_signs(rest >> 7 * i));
        return g;
    }
};

// An empty group under the scales of IQ2_XS and IQ2_S, whose factors are the two nibbles of a byte.
DEVICE Group scaled_by_nibbles(u32 scale, u32 factors) {
    float unit = from_half(scale) / 8;
    return scaled(odd_times(unit, factors & 15), odd_times(unit, factors >> 4));
}

// Body: 32 times 7 signs over a 9-bit index. Side: f16 scale, 16 nibbles of factors.
template <> struct Codec<IQ2_XS> : GridBlocks<64, 10, true, u64, 512, IQ2_XS_GRID> {
    struct Raw {
        uint4 q;
        u32 factors, scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *side = side_of(row, unit);
        return {load16(row.body + 16 * unit), load2(side + 2 + unit % 4 * 2), load2(side)};
    }
    static DEVICE Group decode(const Raw &raw, int, int index, const Point *grid = points()) {
        Group g = scaled_by_nibbles(raw.scale, byte_of(raw.factors, index));
        UNROLL for (int i = 0; i < 4; i++) {
            u32 both = word(raw.q, 2 * index + i / 2) >> i % 2 * 16;
            set_eight(g, i, grid[both & 511], even_signs(both >> 9));
        }
        return g;
    }
};

// Body: 32 indices, 32 bytes of signs, 8 of the indices' top bit pairs, 16 nibbles of factors. Side: f16 scale.
template <> struct Codec<IQ2_S> : GridBlocks<80, 2, true, u64, 1024, IQ2_S_GRID> {
    struct Raw {
        uint2 indices, signs;
        u32 top, factors, scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *body = body_of(row, unit);
        return {load8(body + unit % 4 * 8), load8(body + 32 + unit % 4 * 8), load2(body + 64 + unit % 4 * 2),
                load2(body + 72 + unit % 4 * 2), load2(side_of(row, unit))};
    }
    static DEVICE Group decode(const Raw &raw, int, int index, const Point *grid = points()) {
        Group g = scaled_by_nibbles(raw.scale, byte_of(raw.factors, index));
        UNROLL for (int i = 0; i < 4; i++) {
            u32 at = byte_of(word(raw.indices, index), i) | (raw.top >> (8 * index + 2 * i) & 3) << 8;
            set_eight(g, i, grid[at], word(raw.signs, index) >> 8 * i);
        }
        return g;
    }
};

// ---- A grid of -1, 0 and 1, moved up or down by an eighth. The table holds 0, 8 and 16 eighths. ----

// Body: 32 indices, then 16 bits per group: the top 3 of each index, a 3-bit factor, and a bit that moves
// the group down. Side: f16 scale.
template <> struct Codec<IQ1_S> : GridBlocks<48, 2, false, u64, 2048, IQ1_GRID> {
    static constexpr bool SIGNED = false;
    struct Raw {
        uint2 indices;
        u32 rest, scale;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *body = body_of(row, unit);
        return {load8(body + unit % 4 * 8), load4(body + 32 + unit % 4 * 4), load2(side_of(row, unit))};
    }
    static DEVICE Group decode(const Raw &raw, int, int index, const Point *grid = points()) {
        u32 rest = raw.rest >> 16 * index;
        Group g = scaled(odd_times(from_half(raw.scale) / 8, rest >> 12 & 7));
        g.min[0] = g.scale[0] * (rest & 0x8000 ? 9.f : 7.f);
        UNROLL for (int i = 0; i < 4; i++) {
            u64 point = grid[byte_of(word(raw.indices, index), i) | (rest >> 3 * i & 7) << 8];
            g.q[2 * i] = (u32)point, g.q[2 * i + 1] = (u32)(point >> 32);
        }
        return g;
    }
};

// Body: 32 indices, a nibble for each with its top 3 bits under one that moves the point down. Side: four
// times 16 bits, each four 3-bit factors under a nibble of the f16 scale.
template <> struct Codec<IQ1_M> : GridBlocks<48, 8, true, u64, 2048, IQ1_GRID> {
    struct Raw {
        uint2 indices, side;
        u32 rest;
    };
    static DEVICE Raw load(Row row, int unit) {
        const u8 *body = body_of(row, unit);
        return {load8(body + unit % 4 * 8), load8(side_of(row, unit)), load4(body + 32 + unit % 4 * 4)};
    }
    static DEVICE Group decode(const Raw &raw, int unit, int index, const Point *grid = points()) {
        u32 tops = __byte_perm(raw.side.x, raw.side.y, 0x7531) & BYTES(0xF0);
        float scale = from_half(__byte_perm(tops >> 4 | tops >> 8, 0, 0x20)) / 8;
        u32 factors = word(raw.side, unit / 2 % 2) >> (unit % 2 * 16 + 6 * index);
        Group g = scaled(odd_times(scale, factors & 7), odd_times(scale, factors >> 3 & 7));
        UNROLL for (int i = 0; i < 4; i++) {
            u32 nibble = raw.rest >> (16 * index + 4 * i);
            u64 point = grid[byte_of(word(raw.indices, index), i) | (nibble & 7) << 8];
            // Subtracts 9 or 7 from each byte; 128 more, flipped away afterwards, keeps bytes from borrowing.
            u32 shift = nibble & 8 ? BYTES(128 - 9) : BYTES(128 - 7);
            g.q[2 * i] = ((u32)point + shift) ^ BYTES(0x80), g.q[2 * i + 1] = ((u32)(point >> 32) + shift) ^ BYTES(0x80);
        }
        return g;
    }
};
