// Matmul and convolution as one tiled product, and pooling, which shares the convolution's window.
//
// These stand in for cuBLAS and cuDNN. They use no tensor cores, so one path serves every type and GPU.
#pragma once

#include "arrays.cuh"

namespace arrays {

constexpr int TILE = 64, DEPTH = 16;  // a block's outputs are TILE by TILE, and each thread's 4 by 4

// For each matrix, `put(matrix, row, column, sum over k of left(matrix, row, k) * right(matrix, k, column))`.
// The left operand is contiguous along k, and the right one too if `right_along_k`, else along its columns.
// The next DEPTH terms are loaded into registers while those in shared memory are multiplied. Loads beyond an edge
// are clamped, not skipped: behind a branch each would wait for the one before.
template <class Left, class Right, class Put>
DEVICE void multiply_tiles(int batch, int m, int n, int depth, bool right_along_k, Left left, Right right, Put put) {
    struct alignas(16) Four {
        float at[4];
    };
    __shared__ Four lefts[DEPTH][TILE / 4 + 1], rights[DEPTH][TILE / 4 + 1];
    u32 across = ceil_div(n, TILE), down = ceil_div(m, TILE);
    int low = threadIdx.x % 16, high = threadIdx.x / 16;
    auto right_k = [&](int i) -> int { return right_along_k ? low : threadIdx.x / TILE + 4 * i; };
    auto right_column = [&](int i) -> int { return right_along_k ? high + 16 * i : threadIdx.x % TILE; };
    for (u32 tile = blockIdx.x; tile < batch * down * across; tile += gridDim.x) {
        int matrix = tile / across / down, row = tile / across % down * TILE, column = tile % across * TILE;
        float sums[4][4] = {}, next_left[4], next_right[4];
        auto fetch = [&](int first) {
            UNROLL for (int i = 0; i < 4; i++) {
                int r = row + high + 16 * i, k = first + right_k(i), c = column + right_column(i);
                next_left[i] = left(matrix, min(r, m - 1), min(first + low, depth - 1));
                next_right[i] = right(matrix, min(k, depth - 1), min(c, n - 1));
            }
        };
        fetch(0);
        for (int first = 0; first < depth; first += DEPTH) {
            __syncthreads();
            UNROLL for (int i = 0; i < 4; i++) {
                lefts[low][high / 4 + 4 * i].at[high % 4] = first + low < depth ? next_left[i] : 0;
                rights[right_k(i)][right_column(i) / 4].at[right_column(i) % 4] = first + right_k(i) < depth ? next_right[i] : 0;
            }
            __syncthreads();
            fetch(first + DEPTH);
            UNROLL for (int k = 0; k < DEPTH; k++) {
                Four l = lefts[k][high], r = rights[k][low];
                UNROLL for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += l.at[i / 4] * r.at[i % 4];
            }
        }
        UNROLL for (int i = 0; i < 16; i++) {
            int r = row + 4 * high + i / 4, c = column + 4 * low + i % 4;
            if (r < m && c < n) put(matrix, r, c, sums[i / 4][i % 4]);
        }
    }
}

// No array has 2^31 numbers, so places in them fit an int.
template <Format T> DEVICE void product(const ProductArgs &a, const Frame &frame) {
    Span span(frame);
    int k_step = a.transposed ? 1 : a.n, column_step = a.transposed ? a.k : 1;
    multiply_tiles(
        a.batch, a.m, a.n, a.k, a.transposed,
        [&](int matrix, int row, int k) { return load_one<T>(a.a, matrix * a.a_step + row * a.k + k); },
        [&](int matrix, int k, int column) { return load_one<T>(a.b, matrix * a.b_step + k * k_step + column * column_step); },
        [&](int matrix, int row, int column, float sum) {
            store_one(a.out_type, a.out, (matrix * a.m + row) * a.n + column, sum * a.factor);
        });
}

// What window position `tap` sees of a plane, for one output pixel.
template <Format T> DEVICE float look_through(const ImageArgs &a, int plane, u32 tap, u32 pixel) {
    const Window2d &s = a.window;
    int y = pixel / s.out[1] * s.stride[0] + tap / s.size[1] * s.dilation[0] - s.padding[0];
    int x = pixel % s.out[1] * s.stride[1] + tap % s.size[1] * s.dilation[1] - s.padding[1];
    bool inside = (u32)y < s.in[0] && (u32)x < s.in[1];
    float seen = load_one<T>(a.x, inside ? (plane * s.in[0] + y) * s.in[1] + x : 0);
    return inside ? seen : 0;
}

// Rows are filters, and columns the pixels of all images.
template <Format T> DEVICE void conv2d(const ImageArgs &a, const Frame &frame) {
    Span span(frame);
    u32 pixels = a.window.out[0] * a.window.out[1], taps = a.window.size[0] * a.window.size[1], depth = a.channels * taps;
    multiply_tiles(
        1, a.filters, a.batch * pixels, depth, false,
        [&](int, int filter, int k) { return load_one<T>(a.weight, filter * depth + k); },
        [&](int, int k, int at) { return look_through<T>(a, at / pixels * a.channels + k / taps, k % taps, at % pixels); },
        [&](int, int filter, int at, float sum) {
            float bias = a.bias ? load_one<T>(a.bias, filter) : 0;
            store_one(T, a.out, (at / pixels * a.filters + filter) * pixels + at % pixels, sum + bias);
        });
}

// One thread per output.
template <Format T> DEVICE void max_pool2d(const ImageArgs &a, const Frame &frame) {
    Span span(frame);
    const Window2d &s = a.window;
    u32 pixels = s.out[0] * s.out[1];
    for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < a.batch * a.channels * pixels; at += gridDim.x * THREADS) {
        int top = at % pixels / s.out[1] * s.stride[0] - s.padding[0], left = at % s.out[1] * s.stride[1] - s.padding[1];
        float best = minus_infinity();
        for (int y = max(top, 0); y < min(top + s.size[0], s.in[0]); y++)
            for (int x = max(left, 0); x < min(left + s.size[1], s.in[1]); x++) {
                float seen = load_one<T>(a.x, (at / pixels * s.in[0] + y) * s.in[1] + x);
                if (seen > best || seen != seen) best = seen;
            }
        store_one(T, a.out, at, best);
    }
}

}  // namespace arrays
