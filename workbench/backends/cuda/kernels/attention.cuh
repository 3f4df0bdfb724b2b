// Causal attention over a KV cache, on tensor cores, with online softmax.
//
// The query heads that share a KV head are rows of one product, so a key is read once for all of them.
// A warp takes 16 positions at a time, loaded 16 bytes per lane straight into fragments: the order of
// dimensions does not matter to a dot product, and is undone for the values when they are written.
//
// SPARSE attention treats a token's selected positions as if they were the whole context, and looks up their slots.
#pragma once

#include "cache.cuh"
#include "indices.h"
#include "mma.cuh"

constexpr int POSITIONS = 16;
constexpr float LOG2_E = 1.44269504f;

// The first position that a query at `position` sees.
DEVICE int oldest_seen(const AttentionArgs &a, int position) { return max(position + 1 - a.window, 0); }
DEVICE int slot_of(const AttentionArgs &a, int position) { return position < a.capacity ? position : position % a.capacity; }

// A warp's running attention for 8 * HALVES rows. A lane holds parts of rows lane / 4 and lane / 4 + 8.
// The result so far is sums / total, with weights 2^(score - top).
template <class Keys, class Values, int HALVES, bool SPARSE> struct Running {
    static constexpr int KEY = Keys::SIZE, VALUE = Values::SIZE;
    static constexpr int KEY_LOADS = ceil_div(KEY, 32), VALUE_LOADS = ceil_div(VALUE, 64);
    // Where queries, sums and a whole tile would not fit in the registers, only the sums stay there.
    static constexpr bool WIDE = HALVES * (4 * KEY_LOADS + 16 * VALUE_LOADS) + 8 * KEY_LOADS + 16 * VALUE_LOADS > 224;
    const u16 *queries[HALVES];
    uint4 q[2][WIDE ? 1 : KEY_LOADS] = {};
    int visible[HALVES];  // each row's own position, plus one
    Selected selected;    // if SPARSE
    float top[2] = {-1e30f, -1e30f}, total[2] = {}, sums[VALUE_LOADS][8][2 * HALVES] = {};

    DEVICE uint4 load_query(int half, int c) const { return load_halves8<KEY>(queries[half], 32 * c + lane_id() % 4 * 8); }

    DEVICE void set_row(int half, const u16 *query, int positions) {
        queries[half] = query, visible[half] = positions;
        if constexpr (!WIDE) {
            UNROLL for (int c = 0; c < KEY_LOADS; c++) q[half][c] = load_query(half, c);
        }
    }

    static DEVICE void add_scores(float (&scores)[4], const uint4 &upper, const uint4 &lower, const uint4 &k) {
        mma(scores, {upper.x, lower.x, upper.y, lower.y}, k.x, k.y);
        mma(scores, {upper.z, lower.z, upper.w, lower.w}, k.z, k.w);
    }

    // `start` is a multiple of POSITIONS, so a tile does not wrap around. Nothing is read outside [first, last].
    DEVICE void add_tile(const AttentionArgs &a, const Keys &keys, const Values &values, int start, int first, int last) {
        int g = lane_id() / 4, t = lane_id() % 4, shift = start - slot_of(a, start);
        auto slot = [&](int i) {
            int position = min(max(start + i, first), last);
            return SPARSE ? selected_position(&selected, position) : position - shift;
        };
        int key_slots[2] = {slot(g), slot(8 + g)}, value_slots[4] = {slot(2 * t), slot(2 * t + 1), slot(8 + 2 * t), slot(9 + 2 * t)};
        auto load_key = [&](int n, int c) { return keys.load(key_slots[n], 32 * c + 8 * t); };
        auto load_value = [&](int i, int c) { return values.load(value_slots[i], 64 * c + 8 * g); };
        uint4 v[4][VALUE_LOADS];
        float scores[2][4] = {};
        if constexpr (WIDE) {
#pragma unroll 4
            for (int c = 0; c < KEY_LOADS; c++) {
                uint4 k[2] = {load_key(0, c), load_key(1, c)}, upper = load_query(0, c), lower = HALVES > 1 ? load_query(HALVES - 1, c) : uint4{};
                UNROLL for (int n = 0; n < 2; n++) add_scores(scores[n], upper, lower, k[n]);
            }
        } else {
            uint4 k[2][KEY_LOADS];
            UNROLL for (int n = 0; n < 2; n++) UNROLL for (int c = 0; c < KEY_LOADS; c++) k[n][c] = load_key(n, c);
            UNROLL for (int i = 0; i < 4; i++) UNROLL for (int c = 0; c < VALUE_LOADS; c++) v[i][c] = load_value(i, c);
            UNROLL for (int c = 0; c < KEY_LOADS; c++) UNROLL for (int n = 0; n < 2; n++) add_scores(scores[n], q[0][c], q[1][c], k[n][c]);
        }

        u32 weights[4] = {};
        float decay[2] = {};
        UNROLL for (int h = 0; h < HALVES; h++) {
            float s[4], best = top[h];
            UNROLL for (int i = 0; i < 4; i++) {
                u32 age = visible[h] - 1 - (start + i / 2 * 8 + 2 * t + i % 2);  // huge for a later position
                s[i] = age < a.window ? scores[i / 2][2 * h + i % 2] * (a.scale * LOG2_E) : minus_infinity();
                best = fmaxf(best, s[i]);
            }
            best = reduce_lanes<Max, 4>(best);
            decay[h] = exp2f(top[h] - best);
            top[h] = best;
            UNROLL for (int i = 0; i < 4; i++) s[i] = exp2f(s[i] - best);
            total[h] = total[h] * decay[h] + (s[0] + s[1]) + (s[2] + s[3]);
            weights[h] = pack_halves(s[0], s[1]);
            weights[h + 2] = pack_halves(s[2], s[3]);
        }

        UNROLL for (int c = 0; c < VALUE_LOADS; c++) UNROLL for (int j = 0; j < 8; j++) {
            UNROLL for (int i = 0; i < 4; i++) if (WIDE && j == 0) v[i][c] = load_value(i, c);
            u32 pick = j % 2 ? 0x7632 : 0x5410;  // element j of two positions
            float sum[4] = {};
            UNROLL for (int i = 0; i < 2 * HALVES; i++) sum[i] = sums[c][j][i] * decay[i / 2];
            mma(sum, weights, __byte_perm(word(v[0][c], j / 2), word(v[1][c], j / 2), pick),
                __byte_perm(word(v[2][c], j / 2), word(v[3][c], j / 2), pick));
            UNROLL for (int i = 0; i < 2 * HALVES; i++) sums[c][j][i] = sum[i];
        }
    }

    DEVICE float row_total(int half) const { return reduce_lanes<Sum, 4>(total[half]); }

    // For the dimensions in [first, end), which are multiples of 64.
    template <class Emit> DEVICE void for_sums(int half, int first, int end, Emit emit) const {
        UNROLL for (int c = 0; c < VALUE_LOADS; c++) UNROLL for (int i = 0; i < 16; i++) {
            int dimension = 64 * c + lane_id() % 4 * 16 + i;
            if (64 * c >= first && 64 * c < end && dimension < VALUE) emit(dimension, sums[c][i % 8][2 * half + i / 8]);
        }
    }
};

// By one warp: the key or the value of one KV head of new token `token`.
template <class Keys, class Values>
DEVICE void store_in_cache(const AttentionArgs &a, bool is_key, int token, int kv_head, int position, float *spare) {
    u64 head = (u64)token * a.kv_heads + kv_head, first = (u64)kv_head * a.capacity;
    if (is_key) Keys(a.keys, first).store(slot_of(a, position), position, a.k_head, a.k + head * Keys::SIZE, spare);
    else if (a.v) Values(a.values, first).store(slot_of(a, position), position, HeadArgs{}, a.v + head * Values::SIZE, spare);
}

// What a head's sink adds to a total whose weights are 2^(score - top).
DEVICE float sink_weight(const AttentionArgs &a, int head, float top) { return a.sinks ? exp2f(a.sinks[head] * LOG2_E - top) : 0; }

template <class Keys, class Values> constexpr int SPARE_FLOATS =
    !Keys::SCALED && !Values::SCALED ? 1 : Keys::SIZE > Values::SIZE ? Keys::SIZE : Values::SIZE;

// ---- Many tokens: two launches ----

// One warp per head, 8 to a block. Queries go to the workspace as f16, keys and values to the cache.
template <class Keys, class Values> DEVICE void attention_prepare(const AttentionArgs &a, const Frame &frame) {
    __shared__ float spare[8][SPARE_FLOATS<Keys, Values>];
    Span span(frame);
    int position = control_of(frame)->position, job = blockIdx.x * (blockDim.x / WARP) + warp_id();
    int stored = job - a.tokens * a.heads, token = stored / 2 / a.kv_heads;
    if (stored < 0) {
        u16 *out = (u16 *)a.workspace + (u64)job * a.head_size;
        prepare_head(a.q_head, position + job / a.heads, a.q + (u64)job * a.head_size, a.head_size,
                     [&](int i, float value) { out[i] = saturate_to_half(value); });
    } else if (token < a.new_tokens) {
        int own_position = position + a.tokens - a.new_tokens + token;
        store_in_cache<Keys, Values>(a, stored % 2, token, stored / 2 % a.kv_heads, own_position, spare[warp_id()]);
    }
}

// A warp takes 8 * HALVES rows of KV head blockIdx.x, which if SPARSE are of one token. The last rows see the most,
// so they start first.
template <class Keys, class Values, int HALVES, bool SPARSE> DEVICE void attention_prefill(const AttentionArgs &a, const Frame &frame) {
    constexpr int KEY = Keys::SIZE, VALUE = Values::SIZE;
    Span span(frame);
    int position = control_of(frame)->position, group = a.heads / a.kv_heads, rows = a.tokens * group;
    int job = (gridDim.y - 1 - blockIdx.y) * (blockDim.x / WARP) + warp_id(), first = job * 8 * HALVES;
    if constexpr (SPARSE) {
        int jobs = ceil_div(group, 8 * HALVES), token = job / jobs;
        first = token * group + job % jobs * 8 * HALVES, rows = min(rows, (token + 1) * group);
    }
    if (first < rows) {
        Running<Keys, Values, HALVES, SPARSE> running;
        int oldest = oldest_seen(a, position + first / group), last = position + min(first + 8 * HALVES - 1, rows - 1) / group;
        if constexpr (SPARSE) running.selected = selected_by(&a, first / group, last), last = running.selected.count - 1;
        u64 heads[HALVES];
        UNROLL for (int h = 0; h < HALVES; h++) {
            int row = min(first + 8 * h + lane_id() / 4, rows - 1);
            heads[h] = (u64)(row / group) * a.heads + blockIdx.x * group + row % group;
            running.set_row(h, (const u16 *)a.workspace + heads[h] * KEY, SPARSE ? last + 1 : position + row / group + 1);
        }
        u64 slot = (u64)blockIdx.x * a.capacity;
        for (int start = oldest / POSITIONS * POSITIONS; start <= last; start += POSITIONS)
            running.add_tile(a, Keys(a.keys, slot), Values(a.values, slot), start, oldest, last);
        UNROLL for (int h = 0; h < HALVES; h++) {
            float inverse = 1 / (running.row_total(h) + sink_weight(a, heads[h] % a.heads, running.top[h])), *out = a.out + heads[h] * VALUE;
            if (first + 8 * h + lane_id() / 4 < rows) running.for_sums(h, 0, MAX_HEAD_SIZE, [&](int i, float sum) { out[i] = sum * inverse; });
        }
    }
}
