// Attention for one token, in one launch. At small depths it is all waiting, so whatever needs no input is done first.
#pragma once

#include "attention.cuh"

constexpr int DECODE_WARPS = 8, DECODE_THREADS = 256;

// The token's heads on their way in: ROWS queries, then the new key and the new value.
template <class Keys, class Values, int ROWS> struct NewHeads {
    static constexpr int KEY = Keys::SIZE, VALUE = Values::SIZE;
    HeadTables<KEY> tables[2];  // of queries and keys
    float x[ROWS + 1][KEY], v[VALUE], spare[2][SPARE_FLOATS<Keys, Values>];

    DEVICE void fill_tables(const AttentionArgs &a, int position) {
        constexpr int HALF = DECODE_THREADS / 2;
        if (threadIdx.x < HALF) tables[0].fill(a.q_head, position, threadIdx.x, HALF);
        else tables[1].fill(a.k_head, position, threadIdx.x - HALF, HALF);
    }

    // By the block, which so waits for memory once.
    DEVICE void load(const AttentionArgs &a, int head, int rows, bool stores) {
        constexpr int QUERY_LOADS = ceil_div(ROWS * KEY, DECODE_THREADS), LOADS = ceil_div(KEY > VALUE ? KEY : VALUE, DECODE_THREADS);
        float q[QUERY_LOADS], key[LOADS], value[LOADS];
        auto at = [](int n) -> int { return n * DECODE_THREADS + threadIdx.x; };
        UNROLL for (int n = 0; n < QUERY_LOADS; n++) q[n] = at(n) < rows * KEY ? a.q[head * KEY + at(n)] : 0;
        UNROLL for (int n = 0; n < LOADS; n++) {
            key[n] = stores && at(n) < KEY ? a.k[blockIdx.x * KEY + at(n)] : 0;
            value[n] = stores && a.v && at(n) < VALUE ? a.v[blockIdx.x * VALUE + at(n)] : 0;
        }
        UNROLL for (int n = 0; n < QUERY_LOADS; n++) if (at(n) < ROWS * KEY) x[at(n) / KEY][at(n) % KEY] = q[n];
        UNROLL for (int n = 0; n < LOADS; n++) {
            if (at(n) < KEY) x[ROWS][at(n)] = key[n];
            if (at(n) < VALUE) v[at(n)] = value[n];
        }
    }

    // By one warp each.
    DEVICE void store_key(const AttentionArgs &a, const Keys &keys, int position) {
        keys.store(slot_of(a, position), spare[0], [&](auto emit) { prepare_head(a.k_head, position, x[ROWS], tables[1], emit); });
    }
    DEVICE void store_value(const AttentionArgs &a, const Values &values, int position) {
        values.store(slot_of(a, position), spare[1], [&](auto emit) {
            for (int i = lane_id(); i < VALUE; i += WARP) emit(i, v[i]);
        });
    }
};

// The warps' results, which pass through shared memory WIDTH dimensions at a time.
template <int VALUE, int ROWS> struct WarpResults {
    static constexpr int MOST = 1024 / ROWS / 64 * 64, WIDTH = ceil_div(VALUE < MOST ? VALUE : MOST, 64) * 64;
    float sums[DECODE_WARPS][ROWS][WIDTH + 1];  // the odd length spreads the rows over the banks
    float tops[ROWS][DECODE_WARPS], totals[ROWS][DECODE_WARPS];
};

// Partial results are [VALUE] sums, then their top and their total.
template <int VALUE> DEVICE float *partial(const AttentionArgs &a, int head, int pieces, int piece) {
    return a.workspace + (head * pieces + piece) * (VALUE + 2);
}

// Merges the warps' results for the block's rows: into the output, or if there are several pieces, into a partial one.
template <int VALUE, int ROWS, class Running>
DEVICE void merge_warps(const AttentionArgs &a, const Running &running, WarpResults<VALUE, ROWS> &results, int head, int rows, int pieces) {
    constexpr int WIDTH = WarpResults<VALUE, ROWS>::WIDTH, PER_ROW = DECODE_THREADS / ROWS;
    int given = lane_id() / 4, row = threadIdx.x / PER_ROW;
    float own_total = running.row_total(0), weights[DECODE_WARPS], factor = 1;
    float *out = pieces == 1 ? a.out + (head + row) * VALUE : partial<VALUE>(a, head + row, pieces, blockIdx.z);
    if (given < rows && lane_id() % 4 == 0) results.tops[given][warp_id()] = running.top[0], results.totals[given][warp_id()] = own_total;
    UNROLL for (int first = 0; first < VALUE; first += WIDTH) {
        if (first) __syncthreads();
        if (given < rows) running.for_sums(0, first, first + WIDTH, [&](int i, float sum) { results.sums[warp_id()][given][i - first] = sum; });
        __syncthreads();
        if (row >= rows) continue;
        if (!first) {
            float top = results.tops[row][0], total = 0;
            UNROLL for (int w = 1; w < DECODE_WARPS; w++) top = fmaxf(top, results.tops[row][w]);
            UNROLL for (int w = 0; w < DECODE_WARPS; w++) weights[w] = exp2f(results.tops[row][w] - top), total += weights[w] * results.totals[row][w];
            if (pieces == 1) factor = 1 / (total + sink_weight(a, head + row, top));
            else if (threadIdx.x % PER_ROW == 0) out[VALUE] = top, out[VALUE + 1] = total;
        }
        UNROLL for (int n = 0; n < ceil_div(WIDTH, PER_ROW); n++) {
            int i = n * PER_ROW + threadIdx.x % PER_ROW;
            if (i >= WIDTH || first + i >= VALUE) break;
            float sum = 0;
            UNROLL for (int w = 0; w < DECODE_WARPS; w++) sum += weights[w] * results.sums[w][row][i];
            out[first + i] = sum * factor;
        }
    }
}

// By the last block to finish, while all others have ended, so many loads are in flight. A warp takes a row, or a part of one.
template <int VALUE, int ROWS> DEVICE void merge_pieces(const AttentionArgs &a, int head, int rows, int pieces) {
    static_assert(MAX_SPLITS <= 2 * WARP, "a lane weighs two pieces");
    constexpr int PARTS = DECODE_WARPS / ROWS, OWN = ceil_div(VALUE, PARTS * WARP), AT_ONCE = OWN > 8 ? 4 : OWN > 4 ? 8 : 16;
    int row = warp_id() / PARTS;
    if (row >= rows) return;
    auto of_piece = [&](int piece) { return partial<VALUE>(a, head + row, pieces, min(piece, pieces - 1)); };
    auto dimension = [](int n) { return (n * PARTS + warp_id() % PARTS) * WARP + lane_id(); };
    float loaded[AT_ONCE][OWN], sums[OWN] = {}, tops[2], totals[2], weights[2];
    auto load = [&](int base) {
        UNROLL for (int p = 0; p < AT_ONCE; p++) UNROLL for (int n = 0; n < OWN; n++) loaded[p][n] = __ldcg(of_piece(base + p) + min(dimension(n), VALUE - 1));
    };
    UNROLL for (int j = 0; j < 2; j++) tops[j] = __ldcg(of_piece(j * WARP + lane_id()) + VALUE), totals[j] = __ldcg(of_piece(j * WARP + lane_id()) + VALUE + 1);
    load(0);
    float top = reduce_lanes<Max>(fmaxf(tops[0], tops[1]));
    UNROLL for (int j = 0; j < 2; j++) weights[j] = j * WARP + lane_id() < pieces ? exp2f(tops[j] - top) : 0;
    float factor = 1 / (reduce_lanes<Sum>(weights[0] * totals[0] + weights[1] * totals[1]) + sink_weight(a, head + row, top));
    for (int base = 0; base < pieces; base += AT_ONCE) {
        if (base) load(base);
        UNROLL for (int p = 0; p < AT_ONCE; p++) {
            float weight = __shfl_sync(ALL_LANES, base < WARP ? weights[0] : weights[1], (base + p) % WARP);
            UNROLL for (int n = 0; n < OWN; n++) sums[n] += weight * loaded[p][n];
        }
    }
    UNROLL for (int n = 0; n < OWN; n++) if (dimension(n) < VALUE) a.out[(head + row) * VALUE + dimension(n)] = sums[n] * factor;
}

// The grid is (KV head, ROWS of its query heads, piece of the context), so the blocks of empty pieces start last. Warps
// interleave over the block's piece and merge through shared memory; the last block to finish merges the pieces.
template <class Keys, class Values, int ROWS, bool SPARSE> DEVICE void attention_decode(const AttentionArgs &a, const Frame &frame) {
    constexpr int KEY = Keys::SIZE, VALUE = Values::SIZE;
    constexpr int ROUND = DECODE_WARPS * POSITIONS;  // a tile for each warp; up to two, merging blocks costs more than it saves
    __shared__ union {
        NewHeads<Keys, Values, ROWS> heads;
        WarpResults<VALUE, ROWS> results;
    } shared_in_turn;
    __shared__ __align__(16) u16 queries[ROWS][ceil_div(KEY, 8) * 8];
    __shared__ bool is_last;

    // The position was set before the graph began, so it may be read ahead of the predecessor's end.
    int position = *(volatile int *)&control_of(frame)->position, group = a.heads / a.kv_heads;
    Selected selected = SPARSE ? selected_by(&a, 0, position) : Selected{};
    int newest = SPARSE ? selected.count - 1 : position, oldest = oldest_seen(a, position), origin = oldest / POSITIONS * POSITIONS;
    int seen = newest + 1 - origin, length = max(seen > 2 * ROUND ? ROUND : seen, ceil_div(seen, gridDim.z * POSITIONS) * POSITIONS);
    int pieces = (newest - origin) / length + 1, first = origin + blockIdx.z * length, last = min(first + length - 1, newest);
    int rows = min(ROWS, group - (int)blockIdx.y * ROWS), head = blockIdx.x * group + blockIdx.y * ROWS;
    if (first > last) return;
    Keys keys(a.keys, (u64)blockIdx.x * a.capacity);
    Values values(a.values, (u64)blockIdx.x * a.capacity);
    if (!SPARSE && threadIdx.x == 0 && first < last) {
        int slot = slot_of(a, first), count = min(min(last - first, 2 * ROUND), a.capacity - slot);
        keys.request(slot, count);
        if (a.values.data != a.keys.data) values.request(slot, count);
    }
    if (a.sinks && threadIdx.x == 0) prefetch_line(a.sinks + head);
    auto &heads = shared_in_turn.heads;
    heads.fill_tables(a, position);
    Span span(frame);

    bool stores = last == newest && a.new_tokens;
    heads.load(a, head, rows, stores);
    __syncthreads();
    if (stores && warp_id() == DECODE_WARPS - 1) heads.store_key(a, keys, position);
    if (stores && warp_id() == DECODE_WARPS - 2 && a.v) heads.store_value(a, values, position);
    if (warp_id() < rows)
        prepare_head(a.q_head, position, heads.x[warp_id()], heads.tables[0], [&](int i, float x) { queries[warp_id()][i] = saturate_to_half(x); });
    __syncthreads();

    Running<Keys, Values, 1, SPARSE> running;
    running.selected = selected;
    running.set_row(0, queries[min(lane_id() / 4, rows - 1)], newest + 1);
    for (int start = first + warp_id() * POSITIONS; start <= last; start += ROUND)
        running.add_tile(a, keys, values, start, oldest, last);
    merge_warps(a, running, shared_in_turn.results, head, rows, pieces);
    if (pieces == 1) return;

    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0)  // the counter wraps to zero for the next launch
        is_last = atomicInc((u32 *)control_of(frame)->arrivals + blockIdx.x * gridDim.y + blockIdx.y, pieces - 1) == pieces - 1;
    __syncthreads();
    if (!is_last) return;
    __threadfence();
    merge_pieces<VALUE, ROWS>(a, head, rows, pieces);
}
