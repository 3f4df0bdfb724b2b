// A warp's 16x16 by 16x8 product of halves, summed in float: on tensor cores from sm_75, by hand before.
//
// With g = lane / 4 and t = lane % 4, and each word holding two neighbouring k:
//   a[0], a[2]: row g at k = 2t and 2t + 8;  a[1], a[3]: the same of row g + 8
//   b0, b1:     column g at k = 2t and 2t + 8
//   c[0], c[1]: row g, columns 2t and 2t + 1;  c[2], c[3]: the same of row g + 8
#pragma once

#include "common.cuh"

#if ARCH < 750
__device__ __noinline__ float4 product_by_hand(u32 upper, u32 lower, u32 b) {
    float c[4] = {};
    for (int t = 0; t < 4; t++) {
        u32 rows[2] = {__shfl_sync(ALL_LANES, upper, t, 4), __shfl_sync(ALL_LANES, lower, t, 4)};
        u32 columns[2] = {__shfl_sync(ALL_LANES, b, lane_id() % 4 * 8 + t), __shfl_sync(ALL_LANES, b, lane_id() % 4 * 8 + 4 + t)};
        UNROLL for (int i = 0; i < 4; i++)
            c[i] += from_half(rows[i / 2]) * from_half(columns[i % 2]) + from_half(rows[i / 2] >> 16) * from_half(columns[i % 2] >> 16);
    }
    return {c[0], c[1], c[2], c[3]};
}
#endif

DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if ARCH >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int k = 0; k < 2; k++) {
#if ARCH >= 750
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
#else
        float4 part = product_by_hand(a[2 * k], a[2 * k + 1], k ? b1 : b0);
        c[0] += part.x, c[1] += part.y, c[2] += part.z, c[3] += part.w;
#endif
    }
#endif
}

// Four 8x8 matrices of halves from shared memory. Lane l gives the index of row l % 8 of matrix l / 8.
DEVICE void load_fragments(u32 (&out)[4], const uint4 *shared, int row) {
#if ARCH >= 750
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"((u32)__cvta_generic_to_shared(shared + row))
                 : "memory");
#else
    UNROLL for (int i = 0; i < 4; i++)
        out[i] = ((const u32 *)(shared + __shfl_sync(ALL_LANES, row, 8 * i + lane_id() / 4)))[lane_id() % 4];
#endif
}
