// The linear op for a few tokens or expert slots (blockIdx.y), bound by memory.
//
// The grid fills the GPU once, and each matrix has its share of the blocks. A block quantises the activations into its
// own shared memory, which is cheaper than a launch of its own; then each team of LANES lanes takes two rows at a time:
// neighbours, or the same row of gate and up. The norm's scalar factor is applied to the results.
#pragma once

#include "formats.cuh"
#include "int8_input.cuh"
#include "map.cuh"

// One block per SM. With twice the warps each would get 64 registers, which is slower for every format.
constexpr int MATVEC_THREADS = 512;
constexpr int MATVEC_SHARED_GRID_ARCH = 75;  // older GPUs need their 48 KiB for the activations of long rows
constexpr int MATVEC_PREFETCH = 2560;  // bytes of each first dense row that are requested before the input is ready

// The rows of one matrix, or of gate and up, taken as pairs. A set is a pair for each team of a warp.
template <class F, bool GATED, int LANES> struct Pairs {
    static constexpr int TEAMS = WARP / LANES;
    const LinearArgs &a;
    Matrix first;
    int first_set, expert = 0, home = 0;

    // `block` counts among the matrix's own.
    DEVICE Pairs(const LinearArgs &a, const Matrix &matrix, int block)
        : a(a), first(matrix), first_set(warp_id() * matrix.blocks + block) {}

    static DEVICE int lane() { return threadIdx.x % LANES; }
    static DEVICE int which() { return lane() / (LANES / 2); }  // of the pair's rows this lane finishes
    DEVICE int sets() const { return ceil_div(first.rows, GATED ? TEAMS : 2 * TEAMS); }
    DEVICE int after(int set) const { return set + first.blocks * (blockDim.x / WARP); }
    DEVICE int row(int set, int which) const {
        int pair = set * TEAMS + lane_id() / LANES;
        return GATED ? pair : 2 * pair + which;
    }
    // Rows past the end repeat the last one.
    DEVICE Row locate(int set, int which) const {
        return expert_row<F>(a, first, GATED && which, home, min(row(set, which), first.rows - 1));
    }

    DEVICE void request(int set) const {
        if (set < sets() && lane() < 2) prefetch(locate(set, lane()).body, min(a.columns / F::BLOCK * F::BODY, MATVEC_PREFETCH));
    }

    // What is added to a result, loaded well before it is needed.
    struct Addends {
        float bias, residual;
    };
    DEVICE Addends addends(int set) const {
        int own = min(row(set, which()), first.rows - 1);
        const float *bias = GATED && which() ? a.matrices[1].bias : first.bias;
        return {bias ? bias[FIRST_ROW(&a, first.rows, expert, GATED && which()) + own] : 0, !GATED && a.residual ? a.residual[(u64)blockIdx.y * first.rows + own] : 0};
    }

    DEVICE void finish(int set, const float (&sums)[2], float factor, Addends added) const {
        float y = (which() ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, which() ? sums[0] : sums[1], LANES / 2);
        y = reduce_lanes<Sum, LANES / 2>(y) * factor + added.bias;
        if (GATED) y = apply_gate(a.gated, y, __shfl_xor_sync(ALL_LANES, y, LANES / 2));
        int own = row(set, which());
        if (lane() % (GATED ? LANES : LANES / 2) == 0 && own < first.rows) first.out[(u64)blockIdx.y * first.rows + own] = y + added.residual;
    }
};

DEVICE const float *own_input(const LinearArgs &a) { return a.x + (u64)(blockIdx.y / (u32)(a.slots / a.tokens)) * a.x_stride; }

// A format's grid of points. A warp's scattered look-ups are faster in shared memory, if the GPU has enough of it.
template <class F> struct Grid {
    static constexpr bool IS_SHARED = F::HAS_GRID && ARCH >= 10 * MATVEC_SHARED_GRID_ARCH;

    static DEVICE auto *copy() {
        __shared__ typename F::Point points[F::POINTS];
        return points;
    }

    // The block must meet at a barrier before it decodes.
    static DEVICE void share() {
        if constexpr (IS_SHARED) {
            UNROLL for (int first = 0; first < F::POINTS; first += MATVEC_THREADS)
                if (first + threadIdx.x < F::POINTS) copy()[first + threadIdx.x] = F::points()[first + threadIdx.x];
        }
    }

    static DEVICE Group decode(const typename F::Raw &raw, int unit, int index) {
        if constexpr (IS_SHARED) return F::decode(raw, unit, index, copy());
        else return F::decode(raw, unit, index);
    }
};

// A warp's weights, AHEAD steps before their use, from one set into the next. In a step, a lane takes UNITS of both rows.
template <class F, bool GATED, int LANES> struct WeightStream {
    static constexpr int UNITS = F::GROUPS == 1 && sizeof(typename F::Raw) <= 32 ? 2 : 1;
    static constexpr int AHEAD = F::BULKY ? 1 : 2;
    struct Step {
        typename F::Raw raw[UNITS][2];
    };
    const Pairs<F, GATED, LANES> &pairs;
    int units;  // of a row
    int set, first_unit;  // of the next step to be loaded
    Row rows[2];
    Step steps[AHEAD];

    DEVICE explicit WeightStream(const Pairs<F, GATED, LANES> &pairs) : pairs(pairs), units(pairs.a.columns / (GROUP * F::GROUPS)) {}

    DEVICE void start() {
        set = pairs.first_set, first_unit = 0;
        UNROLL for (Step &step : steps) load(step);
    }

    DEVICE void load(Step &step) {
        if (set >= pairs.sets()) return;
        if (first_unit == 0) rows[0] = pairs.locate(set, 0), rows[1] = pairs.locate(set, 1);
        UNROLL for (int n = 0; n < UNITS; n++) {
            int unit = min(first_unit + n * LANES + pairs.lane(), units - 1);
            __builtin_assume(unit >= 0);
            UNROLL for (int r = 0; r < 2; r++) step.raw[n][r] = F::load(rows[r], unit);
        }
        first_unit += UNITS * LANES;
        if (first_unit >= units) set = pairs.after(set), first_unit = 0;
    }

    DEVICE void add(const Step &step, int from_unit, const Input &in, float (&sums)[2]) const {
        UNROLL for (int n = 0; n < UNITS; n++) {
            int unit = ((from_unit & -LANES) + n * LANES) | pairs.lane();  // shows the compiler that the low bits stay
            __builtin_assume(unit >= 0);
            if (unit >= units) break;
            UNROLL for (int i = 0; i < F::GROUPS; i++) {
                int group = F::group(unit, i);
                uint4 x[2] = {in.q[0][Input::slot(group)], in.q[1][Input::slot(group)]};
                float2 scale_and_sum = in.scale_and_sum[group];
                UNROLL for (int r = 0; r < 2; r++) sums[r] += dot_group<F>(Grid<F>::decode(step.raw[n][r], unit, i), x, scale_and_sum);
            }
        }
    }

    template <class Addends> DEVICE void multiply(const Input &in, float factor, Addends added) {
        float sums[2] = {};
        int own_set = pairs.first_set, from_unit = 0;
        auto take = [&](Step &step) {
            add(step, from_unit, in, sums);
            load(step);
            from_unit += UNITS * LANES;
            if (from_unit < units) return;
            pairs.finish(own_set, sums, factor, added);
            own_set = pairs.after(own_set), from_unit = 0, sums[0] = sums[1] = 0;
            added = pairs.addends(own_set);
        };
#pragma unroll 1
        while (own_set < pairs.sets()) {
            take(steps[0]);
            if (AHEAD == 2 && own_set < pairs.sets()) take(steps[AHEAD - 1]);
        }
    }
};

template <class F, bool GATED, int LANES> DEVICE void multiply_quantised(Pairs<F, GATED, LANES> pairs, const Frame &frame) {
    extern __shared__ uint4 shared[];
    const LinearArgs &a = pairs.a;
    const Routing &r = a.routing;
    int slots = ceil_div(a.columns, 4 * GROUP) * 4;
    Input in = {own_input(a), a.norm, a.columns, {shared, shared + slots}, (float2 *)(shared + 2 * slots)};
    WeightStream<F, GATED, LANES> weights(pairs);

    // Slots that have inputs of their own were routed before the kernel ahead, so their experts can be guessed.
    bool is_early = !r.ids || (a.slots == a.tokens && !r.homes);
    if (a.norm && threadIdx.x == 0 && blockIdx.x == 0) prefetch(a.norm, a.columns * sizeof(float));
    if (r.ids && is_early) pairs.home = min(max((int)__ldcg(CHOICE_OF(&r, blockIdx.y)), 0), r.experts - 1);
    if (is_early) weights.start();
    Span span(frame);

    Quantiser quantiser(in);
    Grid<F>::share();
    if (r.ids) {
        pairs.expert = EXPERT_OF(&r, blockIdx.y);
        int home = home_of(r, pairs.expert);
        if (home < 0) return;
        if (!is_early || home != pairs.home) pairs.home = home, weights.start();
    }
    auto added = pairs.addends(pairs.first_set);
    float squares = quantiser.finish(), factor = 1;
    if (a.norm) factor = inverse_rms(reduce_block<Sum>(squares, 0), a.columns, a.epsilon);
    else __syncthreads();
    weights.multiply(in, factor, added);
}

// Adds this lane's share of two dense rows' products to `sums`. With NORM, returns its share of the input's squares.
template <class F, bool NORM> DEVICE float add_eights(const LinearArgs &a, const Row (&rows)[2], const float *input, float (&sums)[2]) {
    float squares = 0;
#pragma unroll 4
    for (int at = lane_id() * 8; at < a.columns; at += WARP * 8) {
        typename F::Raw raw[2] = {F::load(rows[0], at), F::load(rows[1], at)};
        float x[8], norm[8];
        load_floats8(input + at, x);
        if (NORM && a.norm) {  // without the second test, the compiler puts loads behind this arithmetic
            load_floats8(a.norm + at, norm);
            UNROLL for (int i = 0; i < 8; i++) squares += x[i] * x[i], x[i] *= norm[i];
        }
        UNROLL for (int i = 0; i < 16; i++) sums[i / 8] += F::get(raw[i / 8], i % 8) * x[i % 8];
    }
    return squares;
}

// Dense weights meet the activations as they are. A warp reads them all, so it finds their squares on the way.
template <class F, bool GATED> DEVICE void multiply_dense(Pairs<F, GATED, WARP> pairs, const Frame &frame) {
    const LinearArgs &a = pairs.a;
    if (!a.routing.ids) pairs.request(pairs.first_set);
    Span span(frame);
    if (a.routing.ids) pairs.expert = EXPERT_OF(&a.routing, blockIdx.y), pairs.home = home_of(a.routing, pairs.expert);
    if (pairs.home < 0) return;
    const float *input = own_input(a);
    for (int set = pairs.first_set; set < pairs.sets(); set = pairs.after(set)) {
        auto added = pairs.addends(set);
        Row rows[2] = {pairs.locate(set, 0), pairs.locate(set, 1)};
        float sums[2] = {}, squares = 0;
        if (a.columns % 8 == 0 && !a.norm) {
            add_eights<F, false>(a, rows, input, sums);
        } else if (a.columns % 8 == 0) {
            squares = add_eights<F, true>(a, rows, input, sums);
        } else {
            for (int at = lane_id(); at < a.columns; at += WARP) {
                squares += input[at] * input[at];
                UNROLL for (int r = 0; r < 2; r++) sums[r] += F::at(rows[r], at) * (input[at] * (a.norm ? a.norm[at] : 1));
            }
        }
        pairs.finish(set, sums, a.norm ? inverse_rms(reduce_lanes<Sum>(squares), a.columns, a.epsilon) : 1, added);
    }
}

template <bool GATED, int LANES, Format FIRST, Format... REST>
DEVICE void multiply_in_format(const LinearArgs &a, const Matrix &matrix, int block, const Frame &frame) {
    typedef Codec<FIRST> F;
    if constexpr (sizeof...(REST) > 0) {
        if (matrix.format != FIRST) return multiply_in_format<GATED, LANES, REST...>(a, matrix, block, frame);
    }
    if constexpr (F::DENSE) multiply_dense<F, GATED>({a, matrix, block}, frame);
    else multiply_quantised<F, GATED, LANES>({a, matrix, block}, frame);
}

// Each matrix has one of the FORMATS.
template <bool GATED, int LANES, Format... FORMATS> DEVICE void matvec(const LinearArgs &a, const Frame &frame) {
    int block = blockIdx.x;
    Matrix matrix = a.matrices[0];
    UNROLL for (int m = 1; m < (GATED ? 1 : MAX_PROJECTIONS); m++) if (block >= matrix.blocks) block -= matrix.blocks, matrix = a.matrices[m];
    multiply_in_format<GATED, LANES, FORMATS...>(a, matrix, block, frame);
}
