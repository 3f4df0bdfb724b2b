// The linear op for a few tokens or expert slots (blockIdx.y), bound by memory.
//
// The grid fills the GPU once. Each block quantises the activations into its own shared memory, which
// is cheaper than a launch of its own; then each warp takes two rows at a time: neighbours, or the same
// row of gate and up. The norm's scalar factor is applied to the results.
#pragma once

#include "formats.cuh"
#include "map.cuh"

// One block per SM. With twice the warps each would get 64 registers, and Q6_K would spill.
constexpr int MATVEC_THREADS = 512;
constexpr int MATVEC_PREFETCH = 2560;  // bytes of each first row that are requested before the input is ready
constexpr int FEW_WEIGHTS = 1 << 24;   // in the first matrix, over all slots: then all are requested at once
constexpr int GROUPS_IN_FLIGHT = 4;    // per lane and row

// One token as x = scale * q, per group. The two halves of a group lie in separate arrays, and groups are
// permuted, so that a warp's 16-byte reads meet no bank conflict in any format.
struct Input {
    const float *x, *norm;
    int columns;
    uint4 *q[2];
    float2 *scale_and_sum;
    static DEVICE int slot(int group) { return group ^ (group >> 3 & 1) * 3; }
};

// Returns this thread's share of the sum of squares.
DEVICE float quantise(const Input &in) {
    constexpr int AT_ONCE = 2, STEP = MATVEC_THREADS * 8;
    float squares = 0;
    for (int base = warp_id() * WARP * 8; base < in.columns; base += AT_ONCE * STEP) {
        float x[AT_ONCE][8] = {}, norm[AT_ONCE][8] = {};
        UNROLL for (int n = 0; n < AT_ONCE; n++) {
            int at = base + n * STEP + lane_id() * 8;
            if (at < in.columns) load_floats8(in.x + at, x[n]);
            if (at < in.columns && in.norm) load_floats8(in.norm + at, norm[n]);
        }
        UNROLL for (int n = 0; n < AT_ONCE; n++) {
            if (base + n * STEP >= in.columns) break;
            float top = 0;
            UNROLL for (int i = 0; i < 8; i++) {
                squares += x[n][i] * x[n][i];
                if (in.norm) x[n][i] *= norm[n][i];
                top = fmaxf(top, fabsf(x[n][i]));
            }
            top = reduce_lanes<Max, 4>(top);
            float inverse = top > 1e-30f ? __fdividef(127, top) : 0;
            u32 q[8], packed[2];  // adding 1.5 * 2^23 leaves the nearest integer in the low byte
            UNROLL for (int i = 0; i < 8; i++) q[i] = __float_as_uint(x[n][i] * inverse + 12582912.f);
            UNROLL for (int i = 0; i < 2; i++)
                packed[i] = __byte_perm(__byte_perm(q[4 * i], q[4 * i + 1], 0x40), __byte_perm(q[4 * i + 2], q[4 * i + 3], 0x40), 0x5410);
            int sum = reduce_lanes<Sum, 4>(__dp4a((int)packed[0], (int)BYTES(1), __dp4a((int)packed[1], (int)BYTES(1), 0)));
            int at = base + n * STEP + lane_id() * 8, group = at / GROUP, quarter = lane_id() % 4;
            if (at >= in.columns) continue;
            ((uint2 *)((quarter < 2 ? in.q[0] : in.q[1]) + Input::slot(group)))[quarter % 2] = {packed[0], packed[1]};
            if (quarter == 0) in.scale_and_sum[group] = {top * (1.f / 127), top * (1.f / 127) * sum};
        }
    }
    return squares;
}

template <bool SIGNED> DEVICE int dot4(u32 w, u32 x, int sum) {
    if (SIGNED) return __dp4a((int)w, (int)x, sum);
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(w), "r"(x));
    return sum;
}

template <class F> DEVICE float dot_group(const Group &w, const uint4 (&x)[2], float2 scale_and_sum) {
    int dots[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
        int &dot = dots[F::SPLIT ? i / 4 : 0];
        dot = dot4<F::SIGNED>(w.q[i], word(x, i), dot);
    }
    float sum = (F::SPLIT ? w.scale[0] * dots[0] + w.scale[1] * dots[1] : w.scale[0] * dots[0]) * scale_and_sum.x;
    if (F::SIGNED) return sum;
    sum -= w.min[0] * scale_and_sum.y;
    if (!F::SPLIT) return sum;
    int late = 0;  // the sum of the last 16 activations, which have a min of their own
    UNROLL for (int i = 4; i < 8; i++) late = dot4<true>(BYTES(1), word(x, i), late);
    return sum - (w.min[1] - w.min[0]) * (late * scale_and_sum.x);
}

// Adds this lane's share of two rows' dot products to `sums`.
template <class F> DEVICE void dot_rows(const Row (&rows)[2], const Input &in, float (&sums)[2]) {
    if constexpr (!F::DENSE) {
        constexpr int UNROLLED = GROUPS_IN_FLIGHT / F::GROUPS;
#pragma unroll UNROLLED
        for (int unit = lane_id(); unit < in.columns / (GROUP * F::GROUPS); unit += WARP) {
            __builtin_assume(unit >= 0);
            typename F::Raw raw[2] = {F::load(rows[0], unit), F::load(rows[1], unit)};
            UNROLL for (int i = 0; i < F::GROUPS; i++) {
                int group = F::group(unit, i);
                uint4 x[2] = {in.q[0][Input::slot(group)], in.q[1][Input::slot(group)]};
                float2 scale_and_sum = in.scale_and_sum[group];
                UNROLL for (int r = 0; r < 2; r++) sums[r] += dot_group<F>(F::decode(raw[r], unit, i), x, scale_and_sum);
            }
        }
    } else if (in.columns % 8 == 0) {
#pragma unroll 4
        for (int at = lane_id() * 8; at < in.columns; at += WARP * 8) {
            typename F::Raw raw[2] = {F::load(rows[0], at), F::load(rows[1], at)};
            float x[8], norm[8];
            load_floats8(in.x + at, x);
            if (in.norm) {
                load_floats8(in.norm + at, norm);
                UNROLL for (int i = 0; i < 8; i++) x[i] *= norm[i];
            }
            UNROLL for (int i = 0; i < 16; i++) sums[i / 8] += F::get(raw[i / 8], i % 8) * x[i % 8];
        }
    } else {
        for (int at = lane_id(); at < in.columns; at += WARP)
            UNROLL for (int r = 0; r < 2; r++) sums[r] += F::at(rows[r], at) * (in.x[at] * (in.norm ? in.norm[at] : 1));
    }
}

// The rows of one matrix, or of gate and up, taken as pairs.
template <class F, bool GATED> struct Pairs {
    const Matrix &first, &second;
    const Routing &routing;
    int columns, expert, home;

    DEVICE int count() const { return GATED ? first.rows : ceil_div(first.rows, 2); }
    DEVICE int row(int pair, int which) const { return GATED ? pair : min(2 * pair + which, first.rows - 1); }
    DEVICE Row locate(int pair, int which) const { return expert_row<F>(which ? second : first, routing, columns, home, row(pair, which)); }

    DEVICE void request(int pair, int most_bytes) const {
        if (lane_id() < 2) prefetch(locate(pair, lane_id()).body, min(columns / F::BLOCK * F::BODY, most_bytes));
    }

    DEVICE void multiply(int pair, const Input &in, float factor, const float *residual, int gate) const {
        // The first half of the warp finishes the first row, and the second half the second.
        int which = lane_id() / (WARP / 2), own = row(pair, which);
        u64 at = (u64)blockIdx.y * first.rows + own;
        const float *bias = which ? second.bias : first.bias;
        float offset = bias ? bias[expert * first.rows + own] : 0, skip = residual ? residual[at] : 0, sums[2] = {};
        dot_rows<F>({locate(pair, 0), locate(pair, 1)}, in, sums);
        float y = (which ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, which ? sums[0] : sums[1], WARP / 2);
        y = reduce_lanes<Sum, WARP / 2>(y) * factor + offset;
        if (GATED) y = apply_gate(gate, y, __shfl_xor_sync(ALL_LANES, y, WARP / 2));
        if (lane_id() == 0 || (!GATED && lane_id() == WARP / 2 && 2 * pair + 1 < first.rows)) first.out[at] = y + skip;
    }
};

// Pairs are numbered through all matrices and dealt to the warps of the grid in turn. Calls
// `visit(pairs, pair)` for this warp's, starting from number `next`; with ONCE, for the first only.
template <bool ONCE, bool GATED, int INDEX, Format FIRST, Format... REST, class Visit>
DEVICE void for_own_pairs(const LinearArgs &a, int expert, int home, int next, Visit visit) {
    Pairs<Codec<FIRST>, GATED> pairs = {a.matrices[INDEX], a.matrices[INDEX + GATED], a.routing, a.columns, expert, home};
    for (; next < pairs.count(); next += gridDim.x * (MATVEC_THREADS / WARP)) {
        visit(pairs, next);
        if (ONCE) return;
    }
    if constexpr (!GATED && sizeof...(REST) > 0) for_own_pairs<ONCE, GATED, INDEX + 1, REST...>(a, expert, home, next - pairs.count(), visit);
}

template <bool GATED, Format FIRST, Format... REST> DEVICE void matvec(const LinearArgs &a, const Frame &frame) {
    extern __shared__ uint4 shared[];
    int start = warp_id() * gridDim.x + blockIdx.x, slots = ceil_div(a.columns, 4 * GROUP) * 4;
    auto request_start = [](const auto &pairs, int pair) { pairs.request(pair, MATVEC_PREFETCH); };
    auto request = [](const auto &pairs, int pair) { pairs.request(pair, 1 << 30); };
    u64 weights = (u64)a.slots * a.matrices[0].rows * a.columns;
    if (!a.routing.ids && weights <= FEW_WEIGHTS / 2) for_own_pairs<false, GATED, 0, FIRST, REST...>(a, 0, 0, start, request);
    else if (!a.routing.ids) for_own_pairs<true, GATED, 0, FIRST, REST...>(a, 0, 0, start, request_start);
    if (a.norm && threadIdx.x == 0 && blockIdx.x == 0) prefetch(a.norm, a.columns * sizeof(float));
    Span span(frame);

    // An expert is known only now. Where the chosen ones fit in L2 together, a warp requests all its rows.
    int expert = a.routing.ids ? EXPERT_OF(&a.routing, blockIdx.y) : 0, home = home_of(a.routing, expert);
    if (home < 0) return;
    if (a.routing.ids && weights <= FEW_WEIGHTS) for_own_pairs<false, GATED, 0, FIRST, REST...>(a, expert, home, start, request);

    Input in = {a.x + (u64)(blockIdx.y / (a.slots / a.tokens)) * a.x_stride, a.norm, a.columns, {shared, shared + slots}, (float2 *)(shared + 2 * slots)};
    float squares = 0, factor = 1;
    if constexpr (!Codec<FIRST>::DENSE) squares = quantise(in);
    else if (a.norm) for (int i = threadIdx.x; i < a.columns; i += MATVEC_THREADS) squares += in.x[i] * in.x[i];
    if (a.norm) factor = inverse_rms(reduce_block<Sum>(squares, 0), a.columns, a.epsilon);
    else __syncthreads();

    for_own_pairs<false, GATED, 0, FIRST, REST...>(
        a, expert, home, start, [&](const auto &pairs, int pair) { pairs.multiply(pair, in, factor, a.residual, a.gated); });
}
