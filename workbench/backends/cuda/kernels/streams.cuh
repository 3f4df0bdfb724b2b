// Hyper-connections: from several streams of the hidden state to one row, and back.
#pragma once

#include "map.cuh"

// One thread per element of the output.
DEVICE void mix_streams(const MixStreamsArgs &a, const Frame &frame) {
    Span span(frame);
    u32 at = blockIdx.x * blockDim.x + threadIdx.x, token = at / a.width;
    if (token < a.tokens) {
        float sum = 0;
#pragma unroll 4
        for (int stream = 0; stream < a.streams; stream++) {
            u64 own = ((u64)token * a.streams + stream) * a.width + at % a.width;
            sum += a.x[own] * logistic(a.gates[own]);
        }
        a.out[at] = sum / a.streams;
    }
}

// The grid is (stream of a token, piece of its row). With keys, each block works out the whole row's score.
DEVICE void to_streams(const ToStreamsArgs &a, const Frame &frame) {
    Span span(frame);
    u64 token = blockIdx.x / a.streams, row = (u64)blockIdx.x * a.width;
    float factor = a.weights ? 2 * logistic(a.weights[token * a.stride + blockIdx.x % a.streams] / a.streams) : 1;
    if (a.keys) {
        float score = 0;
        for (int i = threadIdx.x; i < a.width; i += blockDim.x) score += a.keys[row + i] * a.queries[row + i];
        score = reduce_block<Sum>(score, 0) * rsqrtf((float)a.width);
        factor = score == 0 ? 0.5f : logistic(copysignf(sqrtf(fmaxf(fabsf(score), 1e-6f)), score));
    }
    int i = blockIdx.y * blockDim.x + threadIdx.x;
    if (i < a.width) a.out[row + i] = a.x[token * a.width + i] * factor + (a.residual ? a.residual[row + i] : 0);
}
