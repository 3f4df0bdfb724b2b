// The array kernels that are bound by memory: elementwise functions, norms and softmax.
#pragma once

#include "arrays.cuh"

namespace arrays {

// ---- Elementwise ----

// At full bandwidth an H200 has about 30 instructions for each 16-bit number, hence the fast intrinsics.
DEVICE float logistic(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <EachFunction F> DEVICE float apply(float x, float y, float factor) {
    if constexpr (F == EACH_CAST) return x;
    else if constexpr (F == EACH_SCALE) return x * factor;
    else if constexpr (F == EACH_RELU) return x < 0 ? 0 : x;
    else if constexpr (F == EACH_SIGMOID) return logistic(x);
    else if constexpr (F == EACH_TANH) return tanhf(x);
    else if constexpr (F == EACH_GELU) {
        float t = __fdividef(1, 1 + 0.3f * fabsf(x)), tail = __expf(-0.5f * x * x) * NORMAL_TAIL(t);
        return x * (x > 0 ? 1 - tail : tail);
    } else if constexpr (F == EACH_GELU_TANH) return x * logistic(GELU_LOGIT(x));
    else if constexpr (F == EACH_SILU) return x * logistic(x);
    else if constexpr (F == EACH_SWIGLU) return x * logistic(x) * y;
    else if constexpr (F == EACH_MUL) return x * y;
    else return x + y;
}

// Whole packs first; then one number at a time, for the tail, or for all if packs would straddle `b`'s period.
template <EachFunction F, Format IN, Format OUT> DEVICE void each(const EachArgs &a, const Frame &frame) {
    constexpr int N = IN == F32 || OUT == F32 ? 4 : 8;
    constexpr bool BINARY = F >= EACH_SWIGLU;
    Span span(frame);
    bool repeats = BINARY && a.period != a.count;
    u32 packs = repeats && a.period % N ? 0 : a.count / N;
    for (u32 first = blockIdx.x * THREADS * HELD + threadIdx.x; first < packs; first += gridDim.x * THREADS * HELD) {
        Pack<IN, N> x[HELD] = {}, y[HELD] = {};
        UNROLL for (int h = 0; h < HELD; h++) {
            u32 at = min(first + h * THREADS, packs - 1);
            x[h] = Pack<IN, N>::load(a.a, at);
            if constexpr (BINARY) y[h] = Pack<IN, N>::load(a.b, repeats ? at % (a.period / N) : at);
        }
        UNROLL for (int h = 0; h < HELD; h++)
            if (first + h * THREADS < packs)
                Pack<OUT, N>::store(a.out, first + h * THREADS, [&](int i) { return apply<F>(x[h][i], y[h][i], a.factor); });
    }
    for (u32 at = packs * N + blockIdx.x * THREADS + threadIdx.x; at < a.count; at += gridDim.x * THREADS) {
        float x = load_one<IN>(a.a, at), y = BINARY ? load_one<IN>(a.b, at % a.period) : 0;
        store_one(OUT, a.out, at, apply<F>(x, y, a.factor));
    }
}

// ---- Rows ----

// One thread's part of a run of packs that `lanes` threads share. If it fits in registers it is read only once.
template <Format T, int N> struct Share {
    static constexpr int COUNT = N == 1 ? 4 * HELD : HELD;
    const void *data;
    u64 start;
    int packs, lanes;
    Pack<T, N> held[COUNT];

    DEVICE Share(const void *data, u64 start, int packs, int lanes) : data(data), start(start), packs(packs), lanes(lanes) {
        if (lane() < packs) load(lane());
    }
    DEVICE int lane() const { return threadIdx.x & (lanes - 1); }
    DEVICE void load(int first) {
        UNROLL for (int h = 0; h < COUNT; h++) held[h] = Pack<T, N>::load(data, start + min(first + h * lanes, packs - 1));
    }
    // Calls `visit(pack, its place in the run)`, and leaves the first packs loaded for the next pass.
    template <class Visit> DEVICE void pass(Visit visit, bool last = false) {
        for (int first = lane(); first < packs;) {
            UNROLL for (int h = 0; h < COUNT; h++)
                if (first + h * lanes < packs) visit(held[h], first + h * lanes);
            bool more = packs - first > COUNT * lanes, wraps = first != lane() && !last;
            if (more || wraps) load(more ? first + COUNT * lanes : lane());
            first = more ? first + COUNT * lanes : packs;
        }
    }
    DEVICE float sum_around(float centre, bool squared) {
        float sum = 0;
        pass([&](const Pack<T, N> &x, int) {
            UNROLL for (int i = 0; i < N; i++) sum += squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
        });
        return sum;
    }
};

// Over each group of `lanes` threads, a power of two. The whole block must call it.
template <class Op> DEVICE float reduce_group(float x, int lanes) {
    __shared__ float parts[WARP];
    for (int step = min(lanes, WARP) / 2; step; step /= 2) x = Op::of(x, __shfl_xor_sync(ALL_LANES, x, step));
    if (lanes <= WARP) return x;
    __syncthreads();  // the last reduction has been read
    if (lane_id() == 0) parts[warp_id()] = x;
    __syncthreads();
    int warps = lanes / WARP;
    x = parts[(warp_id() & -warps) + (lane_id() & (warps - 1))];
    for (int step = warps / 2; step; step /= 2) x = Op::of(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

template <int N> DEVICE void load_weights(const float *weights, int pack, float (&out)[N]) {
    if constexpr (N == 1) out[0] = __ldg(weights + pack);
    UNROLL for (int i = 0; i < N / 4; i++) {
        uint4 four = __ldg((const uint4 *)weights + pack * (N / 4) + i);
        UNROLL for (int j = 0; j < 4; j++) out[(4 * i + j) % N] = __uint_as_float(word(four, j));
    }
}

// `a.lanes` threads take a row. N is 1 if rows are not whole packs.
template <RowFunction F, Format IN, Format OUT, int N> DEVICE void each_row(const EachRowArgs &a, const Frame &frame) {
    typedef Pack<IN, N> In;
    Span span(frame);
    u32 together = blockDim.x / a.lanes, own = threadIdx.x / a.lanes;
    for (u32 first = blockIdx.x * together; first < a.rows; first += gridDim.x * together) {
        u64 start = (u64)(first + own) * (a.size / N);
        Share<IN, N> row(a.x, start, first + own < a.rows ? a.size / N : 0, a.lanes);
        if constexpr (F == ROW_SOFTMAX) {
            float top = -3.40282347e38f, sum = 0;  // finite, so that a run of -inf adds zeros
            row.pass([&](const In &x, int) {
                float before = top;
                UNROLL for (int i = 0; i < N; i++) top = fmaxf(top, x[i]);
                sum *= __expf(before - top);
                UNROLL for (int i = 0; i < N; i++) sum += __expf(x[i] - top);
            });
            float peak = reduce_group<Max>(top, a.lanes);
            float factor = 1 / reduce_group<Sum>(sum * __expf(top - peak), a.lanes);
            row.pass([&](const In &x, int at) {
                Pack<OUT, N>::store(a.out, start + at, [&](int i) { return __expf(x[i] - peak) * factor; });
            }, true);
        } else {
            float mean = 0;
            if constexpr (F == ROW_LAYER_NORM) mean = reduce_group<Sum>(row.sum_around(0, false), a.lanes) / a.size;
            float factor = rsqrtf(reduce_group<Sum>(row.sum_around(mean, true), a.lanes) / a.size + a.epsilon);
            row.pass([&](const In &x, int at) {
                float weight[N], bias[N] = {};
                load_weights(a.weight, at, weight);
                if (F == ROW_LAYER_NORM && a.bias) load_weights(a.bias, at, bias);
                Pack<OUT, N>::store(a.out, start + at, [&](int i) { return (x[i] - mean) * factor * weight[i] + bias[i]; });
            }, true);
        }
    }
}

// ---- Batch norm: a warp takes a piece of a plane, as much as its registers hold ----

template <Format T, int N> constexpr int PIECE = WARP * Share<T, N>::COUNT * N;

// Calls `visit(share, channel, the piece's number within that channel)` for this warp's pieces.
template <Format T, int N, class Visit> DEVICE void for_pieces(const ChannelArgs &a, Visit visit) {
    static_assert(PIECE<T, N> >= CHANNEL_PIECE, "the workspace counts on it");
    u32 pieces = ceil_div(a.plane, PIECE<T, N>), warps = THREADS / WARP;
    for (u32 piece = blockIdx.x * warps + warp_id(); piece < a.batch * a.channels * pieces; piece += gridDim.x * warps) {
        u32 plane = piece / pieces, first = piece % pieces * PIECE<T, N>;
        Share<T, N> share(a.x, ((u64)plane * a.plane + first) / N, min(a.plane - (int)first, PIECE<T, N>) / N, WARP);
        visit(share, plane % a.channels, plane / a.channels * pieces + piece % pieces);
    }
}

// Each piece's mean, and its sum of squares around that.
template <Format T, int N> DEVICE void piece_moments(const ChannelArgs &a, const Frame &frame) {
    Span span(frame);
    u64 pieces = a.batch * ceil_div(a.plane, PIECE<T, N>);
    for_pieces<T, N>(a, [&](Share<T, N> &share, int channel, int piece) {
        float mean = reduce_group<Sum>(share.sum_around(0, false), WARP) / (share.packs * N);
        float squares = reduce_group<Sum>(share.sum_around(mean, true), WARP);
        float *moments = a.workspace + 2 * (channel * pieces + piece);
        if (lane_id() == 0) moments[0] = mean, moments[1] = squares;
    });
}

// A block joins the pieces of a channel.
template <Format T, int N> DEVICE void channel_moments(const ChannelArgs &a, const Frame &frame) {
    Span span(frame);
    int per_plane = ceil_div(a.plane, PIECE<T, N>), pieces = a.batch * per_plane;
    auto size = [&](int piece) { return min(a.plane - piece % per_plane * PIECE<T, N>, PIECE<T, N>); };
    for (int channel = blockIdx.x; channel < a.channels; channel += gridDim.x) {
        const float *moments = a.workspace + 2 * (u64)channel * pieces;
        float sum = 0, squares = 0;
        for (u64 i = threadIdx.x; i < pieces; i += THREADS) sum += moments[2 * i] * size(i);
        float mean = reduce_group<Sum>(sum, THREADS) / (a.batch * a.plane);
        for (u64 i = threadIdx.x; i < pieces; i += THREADS)
            squares += moments[2 * i + 1] + (moments[2 * i] - mean) * (moments[2 * i] - mean) * size(i);
        squares = reduce_group<Sum>(squares, THREADS);
        if (threadIdx.x == 0) a.mean[channel] = mean, a.variance[channel] = squares / (a.batch * a.plane - 1);
    }
}

template <Format T, int N> DEVICE void batch_norm(const ChannelArgs &a, const Frame &frame) {
    Span span(frame);
    float biased = a.training ? 1 - 1.f / (a.batch * a.plane) : 1;
    for_pieces<T, N>(a, [&](Share<T, N> &share, int channel, int) {
        float mean = a.mean[channel], bias = a.bias[channel];
        float factor = a.weight[channel] * rsqrtf(a.variance[channel] * biased + a.epsilon);
        share.pass([&](const Pack<T, N> &x, int at) {
            Pack<T, N>::store(a.out, share.start + at, [&](int i) { return (x[i] - mean) * factor + bias; });
        }, true);
    });
}

}  // namespace arrays
