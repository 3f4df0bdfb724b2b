// One token's activations as 8-bit numbers in shared memory, and their products with a group of weights.
#pragma once

#include "codec.cuh"

// x = scale * q, per group. The two halves of a group lie in separate arrays, and groups are permuted, so that
// a warp's 16-byte reads meet no bank conflict in any format.
struct Input {
    const float *x, *norm;
    int columns;
    uint4 *q[2];
    float2 *scale_and_sum;
    static DEVICE int slot(int group) { return group ^ (-(group >> 3) & 3); }
};

// A thread's eight activations from `at`, with the norm's weights for them. Four lanes share a group.
struct Eight {
    float x[8], norm[8];

    DEVICE void load(const Input &in, int at) {
        *this = {};
        if (at < in.columns) load_floats8(in.x + at, x);
        if (at < in.columns && in.norm) load_floats8(in.norm + at, norm);
    }

    // Returns the sum of their squares.
    DEVICE float quantise(const Input &in, int at) {
        float squares = 0, top = 0;
        UNROLL for (int i = 0; i < 8; i++) {
            squares += x[i] * x[i];
            if (in.norm) x[i] *= norm[i];
            top = fmaxf(top, fabsf(x[i]));
        }
        top = reduce_lanes<Max, 4>(top);
        float inverse = top > 1e-30f ? __fdividef(127, top) : 0;
        u32 q[8], packed[2];  // adding 1.5 * 2^23 leaves the nearest integer in the low byte
        UNROLL for (int i = 0; i < 8; i++) q[i] = __float_as_uint(x[i] * inverse + 12582912.f);
        UNROLL for (int i = 0; i < 2; i++)
            packed[i] = __byte_perm(__byte_perm(q[4 * i], q[4 * i + 1], 0x40), __byte_perm(q[4 * i + 2], q[4 * i + 3], 0x40), 0x5410);
        int sum = reduce_lanes<Sum, 4>(__dp4a((int)packed[0], (int)BYTES(1), __dp4a((int)packed[1], (int)BYTES(1), 0)));
        int group = at / GROUP, quarter = lane_id() % 4;
        if (at < in.columns) {
            ((uint2 *)((quarter < 2 ? in.q[0] : in.q[1]) + Input::slot(group)))[quarter % 2] = {packed[0], packed[1]};
            if (quarter == 0) in.scale_and_sum[group] = {top * (1.f / 127), top * (1.f / 127) * sum};
        }
        return squares;
    }
};

// The block's threads take eight activations each in turn, with the loads of two turns in flight.
struct Quantiser {
    const Input &in;
    Eight even, odd;
    int at = threadIdx.x * 8, step = blockDim.x * 8;

    DEVICE explicit Quantiser(const Input &in) : in(in) { even.load(in, at), odd.load(in, at + step); }

    // Returns this thread's share of the sum of squares.
    DEVICE float finish() {
        float squares = 0;
        auto is_left = [&] { return at - lane_id() * 8 < in.columns; };  // for any of the warp
        auto take = [&](Eight &eight) {
            squares += eight.quantise(in, at);
            if (in.columns > 2 * step) eight.load(in, at + 2 * step);
            at += step;
        };
#pragma unroll 1
        while (is_left()) {
            take(even);
            if (is_left()) take(odd);
        }
        return squares;
    }
};

template <bool SIGNED> DEVICE int dot4(u32 w, u32 x, int sum) {
    if (SIGNED) return __dp4a((int)w, (int)x, sum);
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(w), "r"(x));
    return sum;
}

template <class F> DEVICE float dot_group(const Group &w, const uint4 (&x)[2], float2 scale_and_sum) {
    int dots[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
        int &dot = dots[F::SPLIT ? i / 4 : 0];
        dot = dot4<F::SIGNED>(w.q[i], word(x, i), dot);
    }
    float sum = (F::SPLIT ? w.scale[0] * dots[0] + w.scale[1] * dots[1] : w.scale[0] * dots[0]) * scale_and_sum.x;
    if (F::SIGNED) return sum;
    sum -= w.min[0] * scale_and_sum.y;
    if (!F::SPLIT) return sum;
    int late = 0;  // the sum of the last 16 activations, which have a min of their own
    UNROLL for (int i = 4; i < 8; i++) late = dot4<true>(BYTES(1), word(x, i), late);
    return sum - (w.min[1] - w.min[0]) * (late * scale_and_sum.x);
}
