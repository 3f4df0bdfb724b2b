// Kernels that pass once over their data: gather and RoPE.
#pragma once

#include "formats.cuh"
#include "heads.cuh"

// One block per token.
template <Format FORMAT> DEVICE void gather(const GatherArgs &a, const Frame &frame) {
    typedef Codec<FORMAT> F;
    Span span(frame);
    Row row = row_of<F>(a.table, a.rows, a.columns, a.ids[blockIdx.x]);
    float *out = a.out + (u64)blockIdx.x * a.columns;
    if constexpr (F::DENSE) {
        for (int i = threadIdx.x; i < a.columns; i += blockDim.x) out[i] = F::at(row, i);
    } else {
        for (int group = threadIdx.x; group < a.columns / GROUP; group += blockDim.x) {
            float weights[GROUP];
            dequantise<F>(F::load(row, F::unit_of(group)), group, weights);
            UNROLL for (int i = 0; i < GROUP; i++) out[group * GROUP + i] = weights[i];
        }
    }
}

// One warp per head.
DEVICE void rope(const RopeArgs &a, const Frame &frame) {
    Span span(frame);
    int head = blockIdx.x * (blockDim.x / WARP) + warp_id();
    u64 at = (u64)head * a.head_size;
    if (head < a.tokens * a.heads)
        prepare_head(a.head, control_of(frame)->position + head / a.heads, a.x + at, a.head_size,
                     [&](int i, float value) { a.out[at + i] = value; });
}

DEVICE void read_memory(const ReadArgs &a, const Frame &frame) {
    Span span(frame);
    u32 seen = 0;
#pragma unroll 4
    for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < a.kibibytes * 64ull; at += gridDim.x * blockDim.x) {
        uint4 v = __ldg((const uint4 *)a.data + at);
        seen ^= v.x ^ v.y ^ v.z ^ v.w;
    }
    if (seen == 0x5EED5EED) *a.sink = 1;
}
