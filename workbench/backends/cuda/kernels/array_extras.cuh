// Dequantisation to any float type, and the delay that the op lab times behind.
#pragma once

#include "arrays.cuh"
#include "formats.cuh"

namespace arrays {

// A thread decodes a group. A warp's groups pass through shared memory, so that its stores are contiguous.
template <Format FORMAT> DEVICE void widen_groups(const DequantiseArgs &a, const Frame &frame) {
    typedef Codec<FORMAT> F;
    __shared__ float staged[THREADS / WARP][WARP][GROUP + 1];
    Span span(frame);
    auto &own = staged[warp_id()];
    u32 per_row = a.columns / GROUP, groups = a.rows * per_row;
    for (u32 first = blockIdx.x * THREADS + warp_id() * WARP; first < groups; first += gridDim.x * THREADS) {
        u32 index = min(first + lane_id(), groups - 1), group = index % per_row;
        float weights[GROUP];
        dequantise<F>(F::load(row_of<F>(a.data, a.rows, a.columns, index / per_row), F::unit_of(group)), group, weights);
        __syncwarp();
        UNROLL for (int i = 0; i < GROUP; i++) own[lane_id()][i] = weights[i];
        __syncwarp();
        UNROLL for (int step = 0; step < GROUP / 4; step++) {
            int pack = step * WARP + lane_id(), from = pack / (GROUP / 4);
            if (first + from < groups)
                store_as<4>(a.out_type, a.out, first * (GROUP / 4) + pack, [&](int i) { return own[from][pack % (GROUP / 4) * 4 + i]; });
        }
    }
}

template <Format FORMAT> DEVICE void widen(const DequantiseArgs &a, const Frame &frame) {
    if constexpr (Codec<FORMAT>::DENSE) {
        Span span(frame);
        for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < (u32)a.rows * a.columns; at += gridDim.x * THREADS)
            store_one(a.out_type, a.out, at, Codec<FORMAT>::at({(const u8 *)a.data, nullptr}, at));
    } else {
        widen_groups<FORMAT>(a, frame);
    }
}

DEVICE void delay(const DelayArgs &a, const Frame &) {
    for (u64 end = clock_ns() + a.nanoseconds; clock_ns() < end;) {}
}

}  // namespace arrays
