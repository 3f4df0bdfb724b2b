// The GPU's side of exchange_args.h: rows that cross behind a flag, and weights and caches read straight from pinned memory.
// Any number of blocks and threads gives the same result.
#pragma once

#include "common.cuh"
#include "exchange_args.h"

constexpr int FETCH_THREADS = 512, LOADS_IN_FLIGHT = 4;
constexpr int FETCH_TILE = FETCH_THREADS * LOADS_IN_FLIGHT;  // 16-byte words that a block stages at a time
// For each block of a gentle fetch, which takes it about a millisecond. With all blocks reading, a row that crosses
// waits some 25 us behind them.
constexpr int GENTLE_BYTES = 8 << 20;

// One block.
DEVICE void post(const CrossingArgs &a, const Frame &frame) {
    Span span(frame);
    for (int i = threadIdx.x; i < a.count; i += blockDim.x) a.target[i] = a.source[i];
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        *(volatile int *)&a.flags->posted = a.number;
    }
}

// One block. Its time starts when the wait ends. After a time-out the token runs to its end on whatever is there.
DEVICE void collect(const CrossingArgs &a, const Frame &frame) {
    Span span(frame);
    if (threadIdx.x == 0) {
        u64 deadline = clock_ns() + a.patience_ms * 1000000ull;
        for (;;) {
            u64 both = *(volatile u64 *)&a.flags->answered;  // and the state, in one trip over the link
            if ((int)both >= a.number || both >> 32 != RUNNING) break;
            if (clock_ns() > deadline) *(volatile int *)&a.flags->state = TIMED_OUT;
        }
        span.restart();
    }
    __syncthreads();
    const volatile float *source = a.source;
    for (int first = threadIdx.x; first < a.count; first += LOADS_IN_FLIGHT * blockDim.x) {
        float x[LOADS_IN_FLIGHT];
        UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; n++) if (first + n * blockDim.x < a.count) x[n] = source[first + n * blockDim.x];
        UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; n++) if (first + n * blockDim.x < a.count) a.target[first + n * blockDim.x] = x[n];
    }
}

// Reads the aligned words that cover `bytes` at `source`, and returns where those bytes then are.
DEVICE const u8 *stage(uint4 *staged, const u8 *source, int bytes) {
    int skipped = (u64)source % 16, words = ceil_div(skipped + bytes, 16);
    const uint4 *aligned = (const uint4 *)(source - skipped);
    for (int first = threadIdx.x; first < words; first += LOADS_IN_FLIGHT * blockDim.x) {
        uint4 loaded[LOADS_IN_FLIGHT];
        UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; n++) if (first + n * blockDim.x < words) loaded[n] = __ldcg(aligned + first + n * blockDim.x);
        UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; n++) if (first + n * blockDim.x < words) staged[first + n * blockDim.x] = loaded[n];
    }
    return (const u8 *)staged + skipped;
}

DEVICE uint4 unaligned16(const u8 *p) {
    const u32 *words = (const u32 *)(p - (u64)p % 4);
    u32 shift = (u64)p % 4 * 8;
    return {__funnelshift_r(words[0], words[1], shift), __funnelshift_r(words[1], words[2], shift),
            __funnelshift_r(words[2], words[3], shift), __funnelshift_r(words[3], words[4], shift)};
}

// By the grid's first `takers` blocks: copies one expert's matrix into the order of codec.cuh. Tiles are dealt to them in
// turn, starting with number `dealt`; returns the number after the last.
DEVICE u32 fetch_matrix(const Stack s, int expert, u8 *target, u32 dealt, u32 takers) {
    __shared__ uint4 staged[FETCH_TILE + 1];
    int per_tile = (FETCH_TILE - 1) * 16 / s.block_bytes, tiles = ceil_div(s.blocks, per_tile);
    int words = s.body_bytes / 16, side_bytes = s.block_bytes - s.body_bytes;
    for (int tile = (blockIdx.x + takers - dealt % takers) % takers; tile < tiles; tile += takers) {
        u64 first = (u64)tile * per_tile;
        int count = min(per_tile, s.blocks - (int)first);
        const u8 *blocks = stage(staged, (const u8 *)s.data + ((u64)expert * s.blocks + first) * s.block_bytes, count * s.block_bytes);
        __syncthreads();
        uint4 *bodies = (uint4 *)target + first * words;
        for (int i = threadIdx.x; i < count * words; i += blockDim.x)
            bodies[i] = unaligned16(blocks + i / words * s.block_bytes + s.body_start + i % words * 16);
        u8 *sides = target + (u64)s.blocks * s.body_bytes + first * side_bytes;
        for (int i = threadIdx.x; i < count * side_bytes; i += blockDim.x) {
            int own = i % side_bytes;
            sides[i] = blocks[i / side_bytes * s.block_bytes + own + (own < s.body_start ? 0 : s.body_bytes)];
        }
        __syncthreads();
    }
    return dealt + tiles;
}

DEVICE u32 fetch_expert(const ExpertPool &pool, Move move, u32 dealt, u32 takers) {
    u8 *home = (u8 *)pool.memory + (u64)move.home * pool.home_bytes;
    for (int m = 0; m < pool.matrices; m++) {
        Stack stack = pool.stacks[move.id / pool.experts * pool.matrices + m];
        dealt = fetch_matrix(stack, move.id % pool.experts, home + stack.offset, dealt, takers);
    }
    return dealt;
}

// It may start before the block's router has run. Blocks of the grid may then differ on whether an expert is unused,
// which is harmless, so the deal of each expert's tiles does not depend on those before.
DEVICE void fetch(const FetchArgs &a, const Frame &frame) {
    Span span(frame);
    u32 takers = gridDim.x;
    if (a.is_gentle) takers = min((int)takers, 1 + (int)((u64)a.list->count * a.pool.home_bytes / GENTLE_BYTES));
    if (blockIdx.x >= takers) return;
    int made = 0;
    for (int n = 0; n < a.list->count; n++) {
        Move move = ((const Move *)(a.list + 1))[n];
        if (a.unused && __syncthreads_or(threadIdx.x == 0 && ((const volatile int *)a.unused)[move.id] == a.list->pass_number)) continue;
        fetch_expert(a.pool, move, 7 * n, takers);
        made++;
    }
    if (a.made && threadIdx.x == 0 && blockIdx.x == 0) *a.made = made;
}

// One block.
DEVICE void find_unused(const UnusedArgs &a, const Frame &frame) {
    __shared__ int is_chosen[MAX_EXPERTS];
    Span span(frame);
    int pass = a.list->pass_number;
    for (int expert = threadIdx.x; expert < a.experts; expert += blockDim.x) is_chosen[expert] = 0;
    __syncthreads();
    for (int slot = threadIdx.x; slot < a.tokens * a.used; slot += blockDim.x) atomicOr(is_chosen + EXPERT_OF(&a, slot), 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < a.experts; expert += blockDim.x) if (!is_chosen[expert]) a.unused[expert] = pass;
}

// For one token. An expert that gets a home here still counts as a miss, so every block of the grid finds the same.
DEVICE void fetch_misses(const FetchMissesArgs &a, const Frame &frame) {
    __shared__ int missed_experts[MAX_EXPERTS];
    Span span(frame);
    const Misses *m = &a.misses;
    for (int j = threadIdx.x; j < m->used; j += blockDim.x) missed_experts[j] = IS_MISS(m, (int)m->ids[j]) ? (int)m->ids[j] : -1;
    __syncthreads();
    int missed = 0;
    for (int j = 0; j < m->used; j++) missed += missed_experts[j] >= 0;
    u32 dealt = 0;
    for (int j = m->used - 1, rank = 0, crossing = m->link_counts[missed]; rank < crossing; j--) {
        if (missed_experts[j] < 0) continue;
        Move move = {a.block * a.pool.experts + missed_experts[j], m->slots + rank++};
        if (threadIdx.x == 0 && blockIdx.x == 0) m->homes[missed_experts[j]] = move.home;
        dealt = fetch_expert(a.pool, move, dealt, gridDim.x);
    }
}

// A whole tensor, for a prefill.
DEVICE void fetch_tensor(const FetchTensorArgs &a, const Frame &frame) {
    Span span(frame);
    fetch_matrix(a.stack, 0, (u8 *)a.target, 0, gridDim.x);
}

// By the whole grid: `count` rows of each head, from slot `first` on and around the end.
template <class Word> DEVICE void copy_plane(const CacheRowsArgs &a, u64 offset, int row_bytes, int first, int count) {
    const Word *source = (const Word *)((const u8 *)a.source + offset);
    Word *target = (Word *)((u8 *)a.target + offset);
    u64 row = row_bytes / sizeof(Word), run = count * row, head = a.slots * row;
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < a.heads * run; i += gridDim.x * blockDim.x) {
        u64 at = i / run * head + (first * row + i % run) % head;
        target[at] = source[at];
    }
}

DEVICE void copy_cache_rows(const CacheRowsArgs &a, const Frame &frame) {
    Span span(frame);
    int position = control_of(frame)->position, earlier = min(a.earlier, position);
    int first = (position - earlier) % a.slots, count = earlier + a.tokens;
    u64 offset = 0;
    for (int row_bytes : a.row_bytes) {
        if ((offset | row_bytes) % 16 == 0) copy_plane<uint4>(a, offset, row_bytes, first, count);
        else copy_plane<u16>(a, offset, row_bytes, first, count);
        offset += (u64)a.heads * a.slots * row_bytes;
    }
}
