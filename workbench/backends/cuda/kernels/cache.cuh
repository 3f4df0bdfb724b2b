// Rows of a KV cache, in f16 or in q8_0. See Cache in args.h.
#pragma once

#include "heads.cuh"

// Eight halves of a row of SIZE; zeros beyond it. Rows lie STRIDE apart.
template <int SIZE, int STRIDE = SIZE> DEVICE uint4 load_halves8(const u16 *row, int at) {
    if constexpr (SIZE % 8 == 0 && STRIDE % 8 == 0) {
        return SIZE % 64 == 0 || at < SIZE ? *(const uint4 *)(row + at) : uint4{};
    } else {
        u32 words[4] = {};
        UNROLL for (int i = 0; i < 8; i++) if (at + i < SIZE) words[i / 2] |= (u32)row[at + i] << i % 2 * 16;
        return {words[0], words[1], words[2], words[3]};
    }
}

// The keys or the values of one KV head.
template <int ROW_SIZE, bool IS_Q8, int STRIDE> struct CacheRows {
    static constexpr int SIZE = ROW_SIZE, WIDTH = IS_Q8 ? 1 : 2;
    u8 *data;
    u16 *scales;

    DEVICE CacheRows(const Cache &cache, u64 first_slot)
        : data((u8 *)cache.data + first_slot * STRIDE * WIDTH), scales(cache.scales + first_slot * (STRIDE / 32)) {}

    DEVICE uint4 load(u64 slot, int at) const {
        if constexpr (!IS_Q8) {
            return load_halves8<SIZE, STRIDE>((const u16 *)data + slot * STRIDE, at);
        } else {
            if (SIZE % 64 != 0 && at >= SIZE) return {};
            uint2 bytes = *(const uint2 *)(data + slot * STRIDE + at);
            u32 scale = scales[slot * (STRIDE / 32) + at / 32] * 0x10001u, halves[4];
            UNROLL for (int i = 0; i < 4; i++) {
                // Under the bits 0x64, a byte with its sign flipped is the half 1152 + q.
                u32 biased = __byte_perm((i < 2 ? bytes.x : bytes.y) ^ BYTES(0x80), 0x64, i % 2 ? 0x4342 : 0x4140);
                asm("{ .reg .b32 q; sub.f16x2 q, %1, %2; mul.f16x2 %0, q, %3; }" : "=r"(halves[i]) : "r"(biased), "r"(0x64806480), "r"(scale));
            }
            return {halves[0], halves[1], halves[2], halves[3]};
        }
    }

    DEVICE void request(u64 slot, int count) const { prefetch(data + slot * STRIDE * WIDTH, count * STRIDE * WIDTH); }

    // By one warp, which has SIZE floats of shared memory in `spare` if the cache is quantised.
    DEVICE void store(u64 slot, int position, const HeadArgs &head, const float *x, float *spare) const {
        if constexpr (!IS_Q8) {
            prepare_head(head, position, x, SIZE, [&](int i, float value) { ((u16 *)data)[slot * STRIDE + i] = saturate_to_half(value); });
        } else {
            prepare_head(head, position, x, SIZE, [&](int i, float value) { spare[i] = value; });
            __syncwarp();
            UNROLL for (int group = 0; group < SIZE / 32; group++) {
                float value = spare[32 * group + lane_id()], top = reduce_lanes<Max>(fabsf(value));
                data[slot * STRIDE + 32 * group + lane_id()] = __float2int_rn(top > 1e-30f ? value * (127 / top) : 0);
                if (lane_id() == 0) scales[slot * (STRIDE / 32) + group] = saturate_to_half(top / 127);
            }
        }
    }
};
