// Rows of a KV cache, which are read as f16 whatever their type. See Cache in args.h.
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

DEVICE float half_of(const uint4 &halves, int i) { return from_half(word(halves, i / 2) >> i % 2 * 16); }

DEVICE u16 round_to_brain_float(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Two bf16 as halves, which is exact from 2^-17 to 65504, and saturates above.
DEVICE u32 halves_of_brain_floats(u32 pair) {
    auto bounded = [](u32 bits) { return fminf(fmaxf(__uint_as_float(bits), -65504.f), 65504.f); };
    return pack_halves(bounded(pair << 16), bounded(pair & 0xFFFF0000));
}

// (x - zero) * scale, of two halves each.
DEVICE u32 rescale_halves(u32 x, u32 zero, u32 scale) {
    u32 result;
    asm("{ .reg .b32 q; sub.f16x2 q, %1, %2; mul.f16x2 %0, q, %3; }" : "=r"(result) : "r"(x), "r"(zero), "r"(scale));
    return result;
}

// The keys or the values of one KV head.
template <int ROW_SIZE, CacheType TYPE, int STRIDE> struct CacheRows {
    static constexpr bool IS_Q4 = TYPE == CACHE_Q4_0, SCALED = IS_Q4 || TYPE == CACHE_Q8_0;
    static constexpr int SIZE = ROW_SIZE, ROW_BYTES = IS_Q4 ? STRIDE / 2 : SCALED ? STRIDE : 2 * STRIDE;
    u8 *data;
    u16 *scales;

    DEVICE CacheRows(const Cache &cache, u64 first_slot)
        : data((u8 *)cache.data + first_slot * ROW_BYTES), scales(cache.scales + first_slot * (STRIDE / 32)) {}

    // Eight numbers from `at`, a multiple of 8; zeros beyond the row.
    DEVICE uint4 load(u64 slot, int at) const {
        const u8 *row = data + slot * ROW_BYTES;
        if constexpr (!SCALED) {
            uint4 x = load_halves8<SIZE, STRIDE>((const u16 *)row, at);
            if (TYPE == CACHE_F16) return x;
            return {halves_of_brain_floats(x.x), halves_of_brain_floats(x.y), halves_of_brain_floats(x.z), halves_of_brain_floats(x.w)};
        } else {
            if (SIZE % 64 != 0 && at >= SIZE) return {};
            uint2 bytes = *(const uint2 *)(row + (IS_Q4 ? at / 32 * 16 + at % 16 : at));
            u32 scale = scales[slot * (STRIDE / 32) + at / 32] * 0x10001u, halves[4];
            UNROLL for (int i = 0; i < 4; i++) {
                // Under the bits 0x64, an unsigned byte is the half 1024 + byte.
                u32 four = i < 2 ? bytes.x : bytes.y, biased = IS_Q4 ? four >> at / 16 % 2 * 4 & BYTES(15) : four ^ BYTES(0x80);
                halves[i] = rescale_halves(__byte_perm(biased, 0x64, i % 2 ? 0x4342 : 0x4140), IS_Q4 ? 0x64086408 : 0x64806480, scale);
            }
            return {halves[0], halves[1], halves[2], halves[3]};
        }
    }

    DEVICE void request(u64 slot, int count) const { prefetch(data + slot * ROW_BYTES, count * ROW_BYTES); }

    // By one warp, which has SIZE floats of shared memory in `spare` if the cache is quantised.
    DEVICE void store(u64 slot, int position, const HeadArgs &head, const float *x, float *spare) const {
        store(slot, spare, [&](auto emit) { prepare_head(head, position, x, SIZE, emit); });
    }

    // The same, for a row that `make(emit)` gives as `emit(index, value)`.
    template <class Make> DEVICE void store(u64 slot, float *spare, Make make) const {
        u8 *row = data + slot * ROW_BYTES;
        if constexpr (!SCALED) {
            make([&](int i, float value) {
                ((u16 *)row)[i] = TYPE == CACHE_F16 ? saturate_to_half(value) : round_to_brain_float(value);
            });
        } else {
            make([&](int i, float value) { spare[i] = value; });
            __syncwarp();
            UNROLL for (int group = 0; group < SIZE / 32; group++) {
                // The number of the largest size becomes 127 or -127 in q8_0, and -8 in q4_0.
                float value = spare[32 * group + lane_id()], top = reduce_lanes<Max>(fabsf(value)), steps = 127;
                if (IS_Q4) steps = reduce_lanes<Max>(value) == top ? -8 : 8;
                int q = __float2int_rn(top > 1e-30f ? value * (steps / top) : 0);
                if constexpr (IS_Q4) {
                    int own = min(q + 8, 15), partner = __shfl_xor_sync(ALL_LANES, own, 16);
                    if (lane_id() < 16) row[16 * group + lane_id()] = own | partner << 4;
                } else {
                    row[32 * group + lane_id()] = q;
                }
                if (lane_id() == 0) scales[slot * (STRIDE / 32) + group] = saturate_to_half(top / steps);
            }
        }
    }
};
