// The indexer of sparse attention, in three launches: store and pool the keys, score the pools, choose the best.
#pragma once

#include "cache.cuh"
#include "indices.h"

constexpr int STORING_WARPS = 4;
constexpr int KEY_LANES = 8;  // that share a pooled key
constexpr int CHOOSING_THREADS = 512;

// One warp for each query head, and then one for each pool that the batch reaches into.
template <class Rows> DEVICE void indexer_store(const IndexerArgs &a, const Frame &frame) {
    constexpr int SIZE = Rows::SIZE;
    __shared__ float spare[STORING_WARPS][SIZE], means[STORING_WARPS][SIZE];
    Span span(frame);
    int position = control_of(frame)->position, batch_end = position + a.tokens, step = max(a.pool, 1);
    int job = blockIdx.x * STORING_WARPS + warp_id(), queries = a.tokens * a.heads;
    int first = (position / step + job - queries) * step, end = first + step;
    if (job < queries) {
        float *out = a.queries + (u64)job * SIZE;
        prepare_head(a.q_head, position + job / a.heads, a.q + (u64)job * SIZE, SIZE, [&](int i, float value) { out[i] = value; });
    } else {
        Rows keys(a.keys, 0);
        for (int p = max(first, position); p < min(end, batch_end); p++) {
            keys.store(p, p, HeadArgs{}, a.k + (u64)(p - position) * SIZE, spare[warp_id()]);
            __syncwarp();
        }
        if (a.pool && end <= batch_end) {
            for (int at = 8 * lane_id(); at < SIZE; at += 8 * WARP) {
                float sums[8] = {};
                for (int p = first; p < end; p++) {
                    uint4 key = keys.load(p, at);
                    UNROLL for (int i = 0; i < 8; i++) sums[i] += half_of(key, i);
                }
                UNROLL for (int i = 0; i < 8; i++) if (at + i < SIZE) means[warp_id()][at + i] = sums[i] / a.pool;
            }
            __syncwarp();
            Rows(a.pooled, 0).store(end - 1, first, a.k_head, means[warp_id()], spare[warp_id()]);
        }
    }
}

// The grid is (token, piece of its pools), and the pieces interleave.
template <class Rows> DEVICE void indexer_score(const IndexerArgs &a, const Frame &frame) {
    constexpr int SIZE = Rows::SIZE, LOADS = ceil_div(SIZE, 8 * KEY_LANES);
    Span span(frame);
    int count = pools_to_score(&a, control_of(frame)->position + blockIdx.x), at_once = blockDim.x / KEY_LANES;
    int own = threadIdx.x % KEY_LANES * 8;
    Rows pooled(a.pooled, 0);
    for (int first = blockIdx.y * at_once; first < count; first += gridDim.y * at_once) {
        // Lanes past the end go along for the shuffles, and write nothing.
        int wanted = first + threadIdx.x / KEY_LANES, pool = min(wanted, count - 1);
        uint4 key[LOADS];
        UNROLL for (int c = 0; c < LOADS; c++) key[c] = pooled.load((pool + 1) * a.pool - 1, 8 * KEY_LANES * c + own);
        float score = 0;
        for (int head = 0; head < a.heads; head++) {
            const float *q = a.queries + ((u64)blockIdx.x * a.heads + head) * SIZE;
            float part = 0;
            UNROLL for (int c = 0; c < LOADS; c++) UNROLL for (int i = 0; i < 8; i++) {
                int at = 8 * KEY_LANES * c + own + i;
                if (at < SIZE) part += q[at] * half_of(key[c], i);
            }
            part = reduce_lanes<Sum, KEY_LANES>(part);
            score += part > 0 ? part : 0;
        }
        if (wanted < count && own == 0) a.scores[(u64)blockIdx.x * a.most_pools + pool] = score;
    }
}

// The sum of `x` over the block's earlier threads.
DEVICE int sum_before(int x) {
    __shared__ int totals[CHOOSING_THREADS / WARP];
    int before = 0;
    UNROLL for (int step = 1; step < WARP; step *= 2) {
        int other = __shfl_xor_sync(ALL_LANES, x, step);
        before += lane_id() & step ? other : 0;
        x += other;
    }
    __syncthreads();  // an earlier call may still be reading
    if (lane_id() == 0) totals[warp_id()] = x;
    __syncthreads();
    for (int warp = 0; warp < warp_id(); warp++) before += totals[warp];
    return before;
}

// One block per token. No score is negative, so their bits are in the same order. The least chosen one is found
// a byte at a time; then each thread writes out the chosen ones among its own run of pools.
DEVICE void indexer(const IndexerArgs &a, const Frame &frame) {
    __shared__ int counts[256], found_byte, found_ties;
    Span span(frame);
    int count = pools_to_score(&a, control_of(frame)->position + blockIdx.x), thread = threadIdx.x;
    const u32 *scores = (const u32 *)a.scores + (u64)blockIdx.x * a.most_pools;
    float *out = a.out + (u64)blockIdx.x * a.chosen;
    if (count == 0) {
        for (int i = thread; i < a.chosen; i += CHOOSING_THREADS) out[i] = i;
        return;
    }
    u32 least = 0, known = 0;
    int ties = a.chosen;  // how many are still to be chosen of those that start as `least` does
    for (int shift = 24; shift >= 0; known |= 255u << shift, shift -= 8) {
        if (thread < 256) counts[thread] = 0;
        __syncthreads();
        for (int i = thread; i < count; i += CHOOSING_THREADS)
            if ((scores[i] & known) == least) atomicAdd(counts + (scores[i] >> shift & 255), 1);
        __syncthreads();
        int own = thread < 256 ? counts[255 - thread] : 0, higher = sum_before(own);
        if (higher < ties && ties <= higher + own) found_byte = 255 - thread, found_ties = ties - higher;
        __syncthreads();
        least |= (u32)found_byte << shift, ties = found_ties;
    }
    int run = ceil_div(count, CHOOSING_THREADS), first = thread * run, end = min(first + run, count), above = 0, equal = 0;
    for (int i = first; i < end; i++) above += scores[i] > least, equal += scores[i] == least;
    int ties_before = min(sum_before(equal), ties);
    out += sum_before(above) + ties_before, ties -= ties_before;
    for (int i = first; i < end; i++)
        if (scores[i] > least || (scores[i] == least && ties-- > 0)) *out++ = i;
}
