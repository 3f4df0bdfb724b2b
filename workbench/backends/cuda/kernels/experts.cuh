// Routing for a mixture of experts; the products themselves are matvec and matmul. See Routing in args.h.
#pragma once

#include "matmul.cuh"

// One block per token. An expert's rank is the number of better ones, so no thread waits for another's choice.
DEVICE void route(const RouteArgs &a, const Frame &frame) {
    __shared__ __align__(16) float logits[MAX_EXPERTS];
    __shared__ float chosen[MAX_EXPERTS];
    Span span(frame);
    float *out = a.out + (u64)blockIdx.x * a.stride;
    int own = threadIdx.x, padded = ceil_div(a.experts, 4) * 4, rank = 0;
    // A NaN loses to everything, so the choice is valid whatever the logits are.
    float logit = own < a.experts ? fmaxf(a.logits[(u64)blockIdx.x * a.experts + own], -1e30f) : minus_infinity();
    for (int base = own; base < a.stride; base += 2 * blockDim.x) {
        float x[2];
        UNROLL for (int n = 0; n < 2; n++) x[n] = base + n * blockDim.x < a.width ? a.x[(u64)blockIdx.x * a.width + base + n * blockDim.x] : 0;
        UNROLL for (int n = 0; n < 2; n++) if (base + n * blockDim.x < a.stride) out[base + n * blockDim.x] = x[n];
    }
    if (own < padded) logits[own] = logit;
    __syncthreads();
    if (own < a.experts) {
#pragma unroll 8
        for (int e = 0; e < padded; e += 4) {
            float4 four = *(const float4 *)(logits + e);
            float others[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int i = 0; i < 4; i++) rank += e + i < own ? others[i] >= logit : others[i] > logit;
        }
        if (rank < a.used) chosen[rank] = logit;
    }
    __syncthreads();
    if (own < a.experts && rank < a.used) {
        float total = 0;
        for (int j = 0; j < a.used; j++) total += expf(chosen[j] - chosen[0]);
        out[a.width + rank] = own;
        out[a.width + a.used + rank] = expf(logit - chosen[0]) / total;
        atomicAdd(a.counts + own, 1);
    }
}

// One thread per number; blockIdx.y is the token.
DEVICE void combine(const CombineArgs &a, const Frame &frame) {
    Span span(frame);
    u64 token = blockIdx.y;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < a.width) {
        float sum = a.residual ? a.residual[token * a.width + i] : 0;
#pragma unroll 8
        for (int j = 0; j < a.used; j++) sum += a.slots[(token * a.used + j) * a.width + i] * a.weights[token * a.stride + j];
        a.out[token * a.width + i] = sum;
    }
}

// One block sorts the slots by expert, into groups of at most a tile.
DEVICE void group_slots(const LinearArgs &a, const Frame &frame) {
    __shared__ int counts[MAX_EXPERTS], next[MAX_EXPERTS];
    Span span(frame);
    const Routing *r = &a.routing;
    int own = threadIdx.x;
    if (own < r->experts) counts[own] = 0;
    __syncthreads();
    for (int slot = own; slot < a.slots; slot += blockDim.x) atomicAdd(counts + EXPERT_OF(r, slot), 1);
    __syncthreads();
    if (own < r->experts) {
        int first = 0, groups = 0;
        for (int e = 0; e < own; e++) first += counts[e], groups += ceil_div(counts[e], TILE);
        for (int done = 0; done < counts[own]; done += TILE) r->groups[1 + groups++] = {own, first + done, min(TILE, counts[own] - done)};
        if (own == r->experts - 1) r->groups[0].count = groups;
        next[own] = first;
    }
    __syncthreads();
    for (int slot = own; slot < a.slots; slot += blockDim.x) r->order[atomicAdd(next + EXPERT_OF(r, slot), 1)] = slot;
}
