// RMS norm of a row by a block.
#pragma once

#include "map.cuh"

// HELD numbers of a thread stay in registers, so that it waits for memory only once. Make it before the Span begins.
template <int HELD> struct RowNorm {
    const float *weight;  // with none, the row stays as it is
    int size;
    float weights[HELD];

    static DEVICE int index(int n) { return threadIdx.x + n * blockDim.x; }

    DEVICE RowNorm(const float *weight, int size) : weight(weight), size(size) {
        UNROLL for (int n = 0; n < HELD; n++) weights[n] = weight && index(n) < size ? weight[index(n)] : 1;
    }

    // Calls `emit(index, normed, other[index])`; `other` is optional.
    template <class Emit> DEVICE void apply(const float *x, const float *other, float epsilon, Emit emit) const {
        float held[HELD], others[HELD], squares = 0, factor = 1;
        UNROLL for (int n = 0; n < HELD; n++) {
            held[n] = index(n) < size ? x[index(n)] : 0;
            others[n] = other && index(n) < size ? other[index(n)] : 0;
        }
        if (weight) {
            UNROLL for (int n = 0; n < HELD; n++) squares += held[n] * held[n];
            for (int i = index(HELD); i < size; i += blockDim.x) squares += x[i] * x[i];
            factor = inverse_rms(reduce_block<Sum>(squares, 0), size, epsilon);
        }
        UNROLL for (int n = 0; n < HELD; n++) if (index(n) < size) emit(index(n), held[n] * factor * weights[n], others[n]);
        for (int i = index(HELD); i < size; i += blockDim.x) emit(i, x[i] * factor * (weight ? weight[i] : 1), other ? other[i] : 0);
    }
};

// One block per row. It has a gate or a residual, but not both.
DEVICE void rms_norm(const RowArgs &a, const Frame &frame) {
    u64 start = (u64)blockIdx.x * a.size;
    RowNorm<4> norm(a.weight + blockIdx.x % a.groups * a.size, a.size);
    const float *other = a.gate ? a.gate : a.residual;
    Span span(frame);
    norm.apply(a.x + start, other ? other + start : nullptr, a.epsilon, [&](int i, float y, float beside) {
        a.out[start + i] = (a.gate ? y * logistic(beside) * (a.sigmoid ? 1 : beside) : y + beside) * a.factor;
    });
}
