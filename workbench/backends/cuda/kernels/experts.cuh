// Routing for a mixture of experts; the products themselves are matvec and matmul. See Routing in args.h.
#pragma once

#include "codec.cuh"
#include "norm.cuh"

constexpr int ROUTE_HELD = 12;  // numbers of the activation that a thread copies at once

// The rank of `own` among `count` numbers in shared memory, padded to fours; of equals the first is better.
DEVICE int rank_among(const float *choice_scores, int count, int own) {
    float own_score = choice_scores[own];
    int rank = 0;
#pragma unroll 8
    for (int e = 0; e < count; e += 4) {
        float4 four = *(const float4 *)(choice_scores + e);
        float others[4] = {four.x, four.y, four.z, four.w};
        UNROLL for (int i = 0; i < 4; i++) rank += e + i < own ? others[i] >= own_score : others[i] > own_score;
    }
    return rank;
}

// By the whole block: lowers the scores of the experts outside the best groups.
DEVICE void keep_best_groups(const RouteArgs &a, float *choice_scores) {
    __shared__ __align__(16) float worth[MAX_EXPERTS];
    int own = threadIdx.x, size = a.experts / a.groups;
    float best = minus_infinity(), second = best;
    for (int e = own * size; own < a.groups && e < (own + 1) * size; e++) second = fmaxf(second, fminf(best, choice_scores[e])), best = fmaxf(best, choice_scores[e]);
    worth[own] = a.sigmoid && size > 1 ? best + second : best;
    __syncthreads();
    if (own < a.experts && rank_among(worth, a.groups, own / size) >= a.groups_used) choice_scores[own] = -3e30f;
    __syncthreads();
}

// By the whole block. Returns the rank of this thread's expert, or at least `used`. It is the number of better
// ones, so no thread waits for another's choice. Only the best of each warp need to be compared with the others.
DEVICE int rank_of_own(const RouteArgs &a, const float *choice_scores) {
    __shared__ __align__(16) float finalists[MAX_EXPERTS];
    int warps = ceil_div(a.experts, WARP), kept = min(ceil_div(a.used, 4) * 4, WARP);
    int rank = warp_id() < warps ? rank_among(choice_scores + warp_id() * WARP, WARP, lane_id()) : MAX_EXPERTS;
    if (warps == 1) return rank;
    if (rank < kept) finalists[warp_id() * kept + rank] = choice_scores[threadIdx.x];
    __syncthreads();
    return rank < kept ? rank_among(finalists, warps * kept, warp_id() * kept + rank) : MAX_EXPERTS;
}

DEVICE void copy_to_routed_row(const RouteArgs &a, const Frame &frame) {
    RowNorm<ROUTE_HELD> norm(a.norm, a.width);
    Span span(frame);
    float *out = a.out + (u64)blockIdx.x * a.stride;
    norm.apply(a.x + (u64)blockIdx.x * a.width, nullptr, a.epsilon, [&](int i, float y, float) { out[i] = y; });
    int padding = a.width + 2 * a.used + threadIdx.x;
    if (padding < a.stride) out[padding] = 0;
}

// The grid is (token, 2): one block chooses, with a thread for each expert, and the other copies the activation.
DEVICE void route(const RouteArgs &a, const Frame &frame) {
    if (blockIdx.y) return copy_to_routed_row(a, frame);
    __shared__ __align__(16) float choice_scores[MAX_EXPERTS];
    __shared__ float chosen[MAX_EXPERTS];
    int own = threadIdx.x;
    int forced = own < a.forced_count ? a.forced[blockIdx.x * a.forced_count + own] : 0;  // in host memory, so asked for early
    float bias = a.bias && own < a.experts ? a.bias[own] : 0;
    float scale = a.scale * (a.expert_scales && own < a.experts ? a.expert_scales[own] : 1);
    Span span(frame);
    float *out = a.out + (u64)blockIdx.x * a.stride;
    // A NaN loses to everything, so the choice is valid whatever the logits are.
    float logit = own < a.experts ? fmaxf(a.logits[(u64)blockIdx.x * a.experts + own], -1e30f) : minus_infinity();
    // A softmax that is normalised again needs only the chosen logits, so the block is spared two reductions.
    bool by_score = a.bias || a.groups > 1, deferred = !a.sigmoid && a.normalised && !by_score;
    float score = a.sigmoid ? logistic(logit) : logit;
    if (!a.sigmoid && !deferred) {
        score = expf(logit - reduce_block<Max>(logit, minus_infinity()));
        score /= reduce_block<Sum>(score, 0);
    }
    choice_scores[own] = by_score && own < a.experts ? fminf(fmaxf(score + bias, -1e30f), 1e30f) : logit;
    __syncthreads();
    if (a.groups > 1) keep_best_groups(a, choice_scores);
    if (a.forced) {
        if (own < a.forced_count) choice_scores[forced] = 1e36f / (own + 1);
        __syncthreads();
    }
    int rank = rank_of_own(a, choice_scores);
    if (rank < a.used) chosen[rank] = score;
    __syncthreads();
    float best = chosen[0], total = 0;
    for (int j = lane_id(); j < a.used; j += WARP) total += deferred ? expf(chosen[j] - best) : chosen[j];
    total = reduce_lanes<Sum>(total);
    if (rank < a.used) {
        score = (deferred ? expf(score - best) : score) * scale;
        out[a.width + rank] = own;
        out[a.width + a.used + rank] = a.normalised ? score / fmaxf(total, 1e-20f) : score;
        atomicAdd(a.counts + own, 1);
    }
}

// One thread per number; blockIdx.y is the token.
DEVICE void combine(const CombineArgs &a, const Frame &frame) {
    constexpr int AT_ONCE = 8;
    Span span(frame);
    u64 token = blockIdx.y;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < a.width) {
        float sum = a.residual ? a.residual[token * a.width + i] : 0;
        for (int first = 0; first < a.used; first += AT_ONCE) {
            float terms[AT_ONCE];
            int homes[AT_ONCE] = {};
            auto slot = [&](int n) { return min(first + n, a.used - 1); };
            UNROLL for (int n = 0; n < AT_ONCE; n++) terms[n] = a.slots[(token * a.used + slot(n)) * a.width + i] * a.weights[token * a.stride + slot(n)];
            if (a.homes) UNROLL for (int n = 0; n < AT_ONCE; n++) homes[n] = a.homes[(int)a.ids[token * a.stride + slot(n)]];
            UNROLL for (int n = 0; n < AT_ONCE; n++) sum += first + n < a.used && homes[n] >= 0 ? terms[n] : 0;
        }
        a.out[token * a.width + i] = sum;
    }
}

// One block sorts the slots by expert, into groups of at most a tile.
template <int TOKENS> DEVICE void group_slots(const LinearArgs &a, const Frame &frame) {
    __shared__ int counts[MAX_EXPERTS], next[MAX_EXPERTS];
    Span span(frame);
    const Routing *r = &a.routing;
    int own = threadIdx.x;
    if (own < r->experts) counts[own] = 0;
    __syncthreads();
    for (int slot = own; slot < a.slots; slot += blockDim.x)
        if (home_of(*r, EXPERT_OF(r, slot)) >= 0) atomicAdd(counts + EXPERT_OF(r, slot), 1);
    __syncthreads();
    if (own < r->experts) {
        int first = 0, groups = 0;
        for (int e = 0; e < own; e++) first += counts[e], groups += ceil_div(counts[e], TOKENS);
        for (int done = 0; done < counts[own]; done += TOKENS) r->groups[1 + groups++] = {own, first + done, min(TOKENS, counts[own] - done)};
        if (own == r->experts - 1) r->groups[0].count = groups;
        next[own] = first;
    }
    __syncthreads();
    for (int slot = own; slot < a.slots; slot += blockDim.x)
        if (counts[EXPERT_OF(r, slot)]) r->order[atomicAdd(next + EXPERT_OF(r, slot), 1)] = slot;
}
