// The linear op for F32 matrices without experts or a gate: routers. They have too few rows to fill a GPU as a matvec,
// and must stay off the tensor cores, which would round them. Columns are a multiple of 4, and rows are numbered
// through all matrices.
#pragma once

#include "common.cuh"

constexpr int ROUTER_THREADS = 256, ROUTER_LOADS = 8;  // of four weights, that a thread holds at most for one token
constexpr int ROUTER_ROWS = 32, ROUTER_TOKENS = 8;     // of a block, for several tokens

DEVICE float4 four_at(const void *numbers, u64 index) { return ((const float4 *)numbers)[index]; }
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float add_products(float sum, float4 a, float4 b) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Returns the matrix that has set number `set` of `size` rows, and makes that number count within it.
DEVICE Matrix matrix_with(const LinearArgs &a, int &set, int size) {
    Matrix matrix = a.matrices[0];
    UNROLL for (int m = 1; m < MAX_PROJECTIONS; m++)
        if (set >= ceil_div(matrix.rows, size)) set -= ceil_div(matrix.rows, size), matrix = a.matrices[m];
    return matrix;
}

// For one token. A block takes one row, which it holds in registers before the token is there.
template <int LOADS> DEVICE void router_token(const LinearArgs &a, const Frame &frame) {
    __shared__ float2 parts[ROUTER_THREADS / WARP];
    int row = blockIdx.x, fours = a.columns / 4;
    Matrix matrix = matrix_with(a, row, 1);
    auto index = [&](int n) { return min(n * ROUTER_THREADS + (int)threadIdx.x, fours - 1); };
    float4 weights[LOADS], norm[LOADS], x[LOADS];
    UNROLL for (int n = 0; n < LOADS; n++) {
        weights[n] = four_at(matrix.data, (u64)row * fours + index(n));
        norm[n] = a.norm ? four_at(a.norm, index(n)) : float4{1, 1, 1, 1};
    }
    float bias = matrix.bias ? matrix.bias[row] : 0;
    Span span(frame);
    UNROLL for (int n = 0; n < LOADS; n++) x[n] = n * ROUTER_THREADS + threadIdx.x < fours ? four_at(a.x, index(n)) : float4{};
    float residual = a.residual ? a.residual[row] : 0, sum = 0, squares = 0;
    UNROLL for (int n = 0; n < LOADS; n++) sum = add_products(sum, weights[n], times(x[n], norm[n])), squares = add_products(squares, x[n], x[n]);
    sum = reduce_lanes<Sum>(sum), squares = reduce_lanes<Sum>(squares);
    if (lane_id() == 0) parts[warp_id()] = {sum, squares};
    __syncthreads();
    if (threadIdx.x == 0) {
        UNROLL for (int w = 1; w < ROUTER_THREADS / WARP; w++) sum += parts[w].x, squares += parts[w].y;
        matrix.out[row] = sum * (a.norm ? inverse_rms(squares, a.columns, a.epsilon) : 1) + bias + residual;
    }
}

// A warp takes 8 rows by 4 tokens, with its lanes along the columns.
DEVICE void multiply_in_floats(const LinearArgs &a) {
    constexpr int ROWS = 8, TOKENS = 4, ACROSS = ROUTER_ROWS / ROWS;
    int set = blockIdx.x, fours = a.columns / 4;
    Matrix matrix = matrix_with(a, set, ROUTER_ROWS);
    int row = set * ROUTER_ROWS + warp_id() % ACROSS * ROWS, token = blockIdx.y * ROUTER_TOKENS + warp_id() / ACROSS * TOKENS;
    if (row >= matrix.rows || token >= a.tokens) return;
    float sums[TOKENS][ROWS] = {}, squares[TOKENS] = {};
    for (int at = lane_id(); at < fours; at += WARP) {
        float4 weights[ROWS], x[TOKENS], norm = a.norm ? four_at(a.norm, at) : float4{1, 1, 1, 1};
        UNROLL for (int r = 0; r < ROWS; r++) weights[r] = four_at(matrix.data, (u64)min(row + r, matrix.rows - 1) * fours + at);
        UNROLL for (int t = 0; t < TOKENS; t++) x[t] = four_at(a.x + (u64)min(token + t, a.tokens - 1) * a.x_stride, at);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            squares[t] = add_products(squares[t], x[t], x[t]);
            UNROLL for (int r = 0; r < ROWS; r++) sums[t][r] = add_products(sums[t][r], weights[r], times(x[t], norm));
        }
    }
    float y = 0;  // each lane keeps one result
    UNROLL for (int t = 0; t < TOKENS; t++) {
        float factor = a.norm ? inverse_rms(reduce_lanes<Sum>(squares[t]), a.columns, a.epsilon) : 1;
        UNROLL for (int r = 0; r < ROWS; r++) {
            float sum = reduce_lanes<Sum>(sums[t][r]);
            if (lane_id() == t * ROWS + r) y = sum * factor;
        }
    }
    row += lane_id() % ROWS, token += lane_id() / ROWS;
    if (row >= matrix.rows || token >= a.tokens) return;
    u64 at = (u64)token * matrix.rows + row;
    matrix.out[at] = y + (matrix.bias ? matrix.bias[row] : 0) + (a.residual ? a.residual[at] : 0);
}

// The grid is (rows, tokens).
DEVICE void router_tokens(const LinearArgs &a, const Frame &frame) {
    Span span(frame);
    multiply_in_floats(a);
}
