// The linear op for many tokens, on tensor cores.
//
// `to_halves` writes the activations to the workspace as f16 [tokens][columns padded to DEPTH], scaled so
// that none overflows, then one float per token that undoes the scale and applies the norm's factor.
// In `matmul` a block computes TOKENS tokens by TILE weight rows. For each DEPTH columns every thread
// decodes one group into shared memory, while the loads of the next are in flight. Where gated, the rows
// of gate and up alternate, so that a thread ends up holding both.
#pragma once

#include "formats.cuh"
#include "map.cuh"
#include "mma.cuh"

constexpr int TILE = 128, DEPTH = 64, MATMUL_THREADS = 256;
constexpr int MANY_TOKENS = 128, FEW_TOKENS = 64;  // of a tile. With few, several blocks share an SM and hide each other's waits
constexpr int CHUNKS = DEPTH / 8;             // of 8 halves in a tile's row
constexpr int STAGES = ARCH >= 800 ? 2 : 1;  // older GPUs lack the shared memory for two

DEVICE int padded_chunks(const LinearArgs &a) { return ceil_div(a.columns, DEPTH) * CHUNKS; }
DEVICE float *token_scales(const LinearArgs &a) { return (float *)((uint4 *)a.workspace + (u64)a.tokens * padded_chunks(a)); }

// One block per token. Columns are a multiple of 8.
DEVICE void to_halves(const LinearArgs &a, const Frame &frame) {
    Span span(frame);
    float squares = 0, top = 0, x[8];
    auto load = [&](int chunk) {
        float norm[8];
        load_floats8(a.x + (u64)blockIdx.x * a.x_stride + 8 * chunk, x);
        if (a.norm) load_floats8(a.norm + 8 * chunk, norm);
        UNROLL for (int i = 0; i < 8; i++) {
            squares += x[i] * x[i];
            if (a.norm) x[i] *= norm[i];
            top = fmaxf(top, fabsf(x[i]));
        }
    };
    for (int chunk = threadIdx.x; chunk < a.columns / 8; chunk += blockDim.x) load(chunk);
    float factor = a.norm ? inverse_rms(reduce_block<Sum>(squares, 0), a.columns, a.epsilon) : 1;
    float gain = 16384 / fmaxf(reduce_block<Max>(top, 0), 1e-30f);
    if (threadIdx.x == 0) token_scales(a)[blockIdx.x] = factor / gain;
    for (int chunk = threadIdx.x; chunk < padded_chunks(a); chunk += blockDim.x) {
        if (chunk < a.columns / 8) load(chunk);
        UNROLL for (int i = 0; i < 8; i++) x[i] = chunk < a.columns / 8 ? x[i] * gain : 0;
        ((uint4 *)a.workspace)[(u64)blockIdx.x * padded_chunks(a) + chunk] = pack_halves(x);
    }
}

// Chunks are permuted within a row, so that eight rows' same chunk lie in different banks.
DEVICE int chunk_at(int row, int chunk) { return row * CHUNKS + (chunk ^ row % 8); }

// One group of a weight row on its way from global to shared memory; zero beyond the row's end.
template <class F> struct StagedGroup {
    typename F::Raw raw[F::DENSE ? GROUP / 8 : 1];

    DEVICE void load(Row row, int group, int columns) {
        if constexpr (F::DENSE) {
            UNROLL for (int i = 0; i < GROUP / 8; i++)
                raw[i] = group * GROUP + 8 * i < columns ? F::load(row, group * GROUP + 8 * i) : typename F::Raw{};
        } else {
            raw[0] = group * GROUP < columns ? F::load(row, F::unit_of(group)) : typename F::Raw{};
        }
    }

    DEVICE void store(uint4 *tile, int row, int group) const {
        float weights[GROUP];
        if constexpr (F::DENSE) {
            UNROLL for (int i = 0; i < GROUP; i++) weights[i] = F::get(raw[i / 8], i % 8);
        } else {
            dequantise<F>(raw[0], group, weights);
        }
        UNROLL for (int i = 0; i < GROUP / 8; i++) tile[chunk_at(row, group % 2 * 4 + i)] = pack_halves(weights + 8 * i);
    }
};

// A block's slots: `most` tokens in a row, or up to as many slots that chose one expert.
struct OwnSlots : SlotGroup {
    const int *order;
    int per_input;

    DEVICE OwnSlots(const LinearArgs &a, int most) : order(a.routing.ids ? a.routing.order : nullptr), per_input(a.slots / a.tokens) {
        SlotGroup plain = {0, (int)blockIdx.x * most, min(most, a.slots - (int)blockIdx.x * most)}, none = {};
        *(SlotGroup *)this = !order ? plain : blockIdx.x < a.routing.groups[0].count ? a.routing.groups[1 + blockIdx.x] : none;
    }
    DEVICE int slot(int i) const { return order ? order[first + i] : first + i; }
    DEVICE int input(int i) const { return slot(i) / per_input; }
};

// A warp holds half the tokens by 32 rows of the result, as HEIGHT by 4 fragments.
template <int TOKENS> struct WarpTile {
    static constexpr int HEIGHT = TOKENS / 32;
    int token = warp_id() / 4 * (TOKENS / 2), row = warp_id() % 4 * 32;
    float sums[HEIGHT][4][4] = {};

    template <int FRAGMENTS> DEVICE void multiply(const uint4 *inputs, const uint4 *weights) {
        int lane = lane_id();
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            u32 x[FRAGMENTS][4], w[2][4];
            UNROLL for (int n = 0; n < 2; n++)
                load_fragments(w[n], weights, chunk_at(row + 16 * n + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
            UNROLL for (int m = 0; m < FRAGMENTS; m++) load_fragments(x[m], inputs, chunk_at(token + 16 * m + lane % 16, chunk + lane / 16));
            UNROLL for (int m = 0; m < FRAGMENTS; m++)
                UNROLL for (int n = 0; n < 4; n++) mma(sums[m][n], x[m], w[n / 2][n % 2 * 2], w[n / 2][n % 2 * 2 + 1]);
        }
    }

    template <bool GATED> DEVICE void write(const LinearArgs &a, const OwnSlots &slots, const Matrix &first, const Matrix &second, int first_row) const {
        UNROLL for (int i = 0; i < 2 * HEIGHT; i++) {
            int index = token + 8 * i + lane_id() / 4;
            if (index >= slots.count) continue;
            int own_token = slots.slot(index);
            float scale = token_scales(a)[slots.input(index)];
            UNROLL for (int n = 0; n < 4; n++) {
                int slot = row + 8 * n + lane_id() % 4 * 2, own = first_row + (GATED ? slot / 2 : slot);
                float y[2] = {sums[i / 2][n][i % 2 * 2] * scale, sums[i / 2][n][i % 2 * 2 + 1] * scale};
                UNROLL for (int j = 0; j < (GATED ? 1 : 2); j++) {
                    if (own + j >= first.rows) continue;
                    u64 at = (u64)own_token * first.rows + own + j;
                    if (first.bias) y[j] += first.bias[FIRST_ROW(&a, first.rows, slots.expert, 0) + own + j];
                    if (GATED) y[j] = apply_gate(a.gated, y[j], y[1] + (second.bias ? second.bias[FIRST_ROW(&a, first.rows, slots.expert, 1) + own] : 0));
                    first.out[at] = a.residual ? y[j] + a.residual[at] : y[j];
                }
            }
        }
    }
};

template <class F, bool GATED, int TOKENS> DEVICE void multiply_tile(const LinearArgs &a, const Matrix &first, const Matrix &second, int first_row) {
    extern __shared__ uint4 shared[];  // [STAGES][TOKENS inputs, then TILE weight rows][CHUNKS]
    constexpr int OWN_CHUNKS = TOKENS * CHUNKS / MATMUL_THREADS, TOKENS_AT_ONCE = MATMUL_THREADS / CHUNKS;
    OwnSlots slots(a, TOKENS);
    if (slots.count == 0) return;
    // Rows and tokens past the end repeat the last one; their results are not written.
    u32 slot = threadIdx.x / 2, half = threadIdx.x % 2;
    int source = min(first_row + (int)(GATED ? slot / 2 : slot), first.rows - 1);
    Row row = expert_row<F>(a, first, GATED && slot % 2, home_of(a.routing, slots.expert), source);
    const uint4 *tokens[OWN_CHUNKS];
    UNROLL for (int i = 0; i < OWN_CHUNKS; i++) {
        int token = slots.input(min((int)(i * TOKENS_AT_ONCE + threadIdx.x / CHUNKS), slots.count - 1));
        tokens[i] = (const uint4 *)a.workspace + (u64)token * padded_chunks(a) + threadIdx.x % CHUNKS;
    }

    StagedGroup<F> group;
    uint4 inputs[OWN_CHUNKS];
    auto stage = [&](u32 step) { return shared + step % STAGES * (TOKENS + TILE) * CHUNKS; };
    auto load = [&](u32 step) {
        __builtin_assume((int)(2 * step + half) >= 0);
        group.load(row, 2 * step + half, a.columns);
        UNROLL for (int i = 0; i < OWN_CHUNKS; i++) if (i * TOKENS_AT_ONCE < slots.count) inputs[i] = tokens[i][step * CHUNKS];
    };
    auto store = [&](u32 step) {
        __builtin_assume((int)(2 * step + half) >= 0);
        group.store(stage(step) + TOKENS * CHUNKS, slot, 2 * step + half);
        UNROLL for (int i = 0; i < OWN_CHUNKS; i++) if (i * TOKENS_AT_ONCE < slots.count)
            stage(step)[chunk_at(i * TOKENS_AT_ONCE + threadIdx.x / CHUNKS, threadIdx.x % CHUNKS)] = inputs[i];
    };

    WarpTile<TOKENS> tile;
    u32 steps = ceil_div(a.columns, DEPTH);
    load(0);
    for (u32 step = 0; step < steps; step++) {
        store(step);
        if (step + 1 < steps) load(step + 1);
        __syncthreads();
        // An expert seldom gets a whole tile of slots.
        const uint4 *weights = stage(step) + TOKENS * CHUNKS;
        if (tile.token + TOKENS / 4 < slots.count) tile.template multiply<TOKENS / 32>(stage(step), weights);
        else if (tile.token < slots.count) tile.template multiply<TOKENS / 64>(stage(step), weights);
        if (STAGES == 1) __syncthreads();
    }
    tile.template write<GATED>(a, slots, first, second, first_row);
}

// Row tiles (blockIdx.y) are numbered through all matrices.
template <bool GATED, int TOKENS, int INDEX, Format FIRST, Format... REST> DEVICE void find_tile(const LinearArgs &a, int tile) {
    constexpr int ROWS = GATED ? TILE / 2 : TILE;
    int tiles = ceil_div(a.matrices[INDEX].rows, ROWS);
    if (tile < tiles) multiply_tile<Codec<FIRST>, GATED, TOKENS>(a, a.matrices[INDEX], a.matrices[INDEX + GATED], tile * ROWS);
    else if constexpr (!GATED && sizeof...(REST) > 0) find_tile<GATED, TOKENS, INDEX + 1, REST...>(a, tile - tiles);
}

template <bool GATED, int TOKENS, Format... FORMATS> DEVICE void matmul(const LinearArgs &a, const Frame &frame) {
    Span span(frame);
    find_tile<GATED, TOKENS, 0, FORMATS...>(a, blockIdx.y);
}
