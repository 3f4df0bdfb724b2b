// The gated delta net and Mamba-2. Tokens follow each other, so threads share out the state, and hold it in registers.
// The state and the position are an earlier pass's work, so they are loaded before the Span begins.
#pragma once

#include "indices.h"
#include "map.cuh"

// One thread per channel and phase (blockIdx.y): the positions of one phase meet only each other.
// Short filters are padded with zeros on the old side.
DEVICE void convolution(const ConvolutionArgs &a, const Frame &frame) {
    constexpr int AT_ONCE = 8;  // tokens whose loads are in flight together
    int wanted = blockIdx.x * blockDim.x + threadIdx.x, channel = min(wanted, a.channels - 1), skipped = MAX_TAPS - a.taps;
    int position = *(volatile int *)&control_of(frame)->position;
    float *state = a.state + (u64)blockIdx.y * (a.taps - 1) * a.channels + channel;
    float weights[MAX_TAPS], seen[MAX_TAPS], bias = a.bias ? a.bias[channel] : 0;
    UNROLL for (int i = 0; i < MAX_TAPS; i++) {
        weights[i] = i >= skipped ? a.weights[channel * a.taps + i - skipped] : 0;
        seen[i] = position > 0 && i > skipped && wanted < a.channels ? state[(i - skipped - 1) * a.channels] : 0;
    }
    Span span(frame);
    if (wanted < a.channels) {
        for (int first = first_in_phase(&a, position, blockIdx.y); first < a.tokens; first += AT_ONCE * a.dilation) {
            auto token = [&](int n) { return first + n * a.dilation; };
            float x[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; n++) x[n] = token(n) < a.tokens ? a.x[(u64)token(n) * a.x_stride + channel] : 0;
            UNROLL for (int n = 0; n < AT_ONCE; n++) if (token(n) < a.tokens) {
                float sum = bias;
                UNROLL for (int i = 0; i < MAX_TAPS; i++) {
                    seen[i] = i + 1 < MAX_TAPS ? seen[(i + 1) % MAX_TAPS] : x[n];
                    sum += seen[i] * weights[i];
                }
                a.out[(u64)token(n) * a.channels + channel] = silu(sum);
            }
        }
        UNROLL for (int i = 1; i < MAX_TAPS; i++) if (i > skipped) state[(i - skipped - 1) * a.channels] = seen[i];
    }
}

constexpr int STATE_THREADS = 128, ROW_LANES = 8;  // of a block, and those that share a row of the state
constexpr int BLOCK_ROWS = STATE_THREADS / ROW_LANES;

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// One lane's share of SIZE numbers, padded with zeros.
template <int SIZE> struct Share {
    static constexpr int FOURS = ceil_div(SIZE, 4 * ROW_LANES), OWN = 4 * FOURS;
    float x[OWN];

    static DEVICE int column(int n) { return n * ROW_LANES + threadIdx.x % ROW_LANES; }
    static DEVICE bool exists(int n) { return SIZE == OWN * ROW_LANES || column(n) < SIZE; }
    DEVICE float &operator[](int n) { return x[n]; }

    DEVICE void load(const float *row, bool is_wanted = true) {
        UNROLL for (int n = 0; n < OWN; n++) x[n] = is_wanted && exists(n) ? row[column(n)] : 0;
    }
    DEVICE void store(float *row) const {
        UNROLL for (int n = 0; n < OWN; n++) if (exists(n)) row[column(n)] = x[n];
    }

    // All lanes' shares in shared memory.
    typedef float4 Staged[FOURS][ROW_LANES];
    DEVICE void stage(Staged &staged) const {
        UNROLL for (int n = 0; n < FOURS; n++) staged[n][threadIdx.x % ROW_LANES] = {x[4 * n], x[4 * n + 1], x[4 * n + 2], x[4 * n + 3]};
    }
    DEVICE void unstage(const Staged &staged) {
        UNROLL for (int n = 0; n < FOURS; n++) {
            float4 four = staged[n][threadIdx.x % ROW_LANES];
            x[4 * n] = four.x, x[4 * n + 1] = four.y, x[4 * n + 2] = four.z, x[4 * n + 3] = four.w;
        }
    }

    DEVICE float dot(const Share &other) const {
        float sums[2] = {};
        UNROLL for (int n = 0; n < OWN; n++) sums[n % 2] += x[n] * other.x[n];
        return reduce_lanes<Sum, ROW_LANES>(sums[0] + sums[1]);
    }
};

// What a block's rows of value head blockIdx.y need of a token, in shared memory.
template <int SIZE> struct StagedToken {
    typename Share<SIZE>::Staged q, k;
    float v[BLOCK_ROWS], q_factor, k_factor, qk, decay, beta;
};

// The same on its way there, through the lanes of one row.
template <int SIZE> struct DeltaToken {
    static constexpr int OWN_VALUES = BLOCK_ROWS / ROW_LANES;
    Share<SIZE> q, k;
    float v[OWN_VALUES], alpha, beta;

    static DEVICE int value_row(int n) { return n * ROW_LANES + threadIdx.x % ROW_LANES; }

    DEVICE void load(const DeltaRuleArgs &a, u64 token) {
        const float *mixed = a.mixed + token * (2 * a.key_heads + a.value_heads) * SIZE;
        const float *query = mixed + KEY_HEAD_OF(&a, blockIdx.y) * SIZE, *values = mixed + (2 * a.key_heads + blockIdx.y) * SIZE;
        q.load(query), k.load(query + a.key_heads * SIZE);
        UNROLL for (int n = 0; n < OWN_VALUES; n++) v[n] = values[min((int)blockIdx.x * BLOCK_ROWS + value_row(n), SIZE - 1)];
        alpha = a.alpha[token * a.value_heads + blockIdx.y], beta = a.beta[token * a.value_heads + blockIdx.y];
    }

    DEVICE void stage(StagedToken<SIZE> &staged, float rate, float offset, float epsilon) const {
        float qq = q.dot(q), kk = k.dot(k), qk = q.dot(k);
        q.stage(staged.q), k.stage(staged.k);
        UNROLL for (int n = 0; n < OWN_VALUES; n++) staged.v[value_row(n)] = v[n];
        if (threadIdx.x % ROW_LANES) return;
        staged.q_factor = rsqrtf((qq + epsilon) * SIZE), staged.k_factor = rsqrtf(kk + epsilon), staged.qk = qk;
        staged.decay = expf(rate * softplus(alpha + offset)), staged.beta = logistic(beta);
    }
};

// The grid is (rows of the state, value head). The lanes of each row prepare one of the next BLOCK_ROWS tokens for all
// rows. S q after the change follows from S q before it, so a token waits for one round of shuffles.
template <int SIZE> DEVICE void delta_rule(const DeltaRuleArgs &a, const Frame &frame) {
    __shared__ StagedToken<SIZE> staged[BLOCK_ROWS];
    // Rows past the end go along for the shuffles, and write nothing.
    int own = threadIdx.x / ROW_LANES, wanted = blockIdx.x * BLOCK_ROWS + own, row = min(wanted, SIZE - 1);
    float *state = a.state + ((u64)blockIdx.y * SIZE + row) * SIZE;
    float rate = a.rates[blockIdx.y], offset = a.offsets[blockIdx.y];
    Share<SIZE> s, q, k;
    s.load(state, *(volatile int *)&control_of(frame)->position > 0 && wanted < SIZE);
    Span span(frame);
    DeltaToken<SIZE> next;
    next.load(a, min(own, a.tokens - 1));
    for (int first = 0; first < a.tokens; first += BLOCK_ROWS) {
        if (first) __syncthreads();
        next.stage(staged[own], rate, offset, a.epsilon);
        if (first + BLOCK_ROWS < a.tokens) next.load(a, min(first + BLOCK_ROWS + own, a.tokens - 1));
        __syncthreads();
#pragma unroll 2
        for (int n = 0; n < min(BLOCK_ROWS, a.tokens - first); n++) {
            const StagedToken<SIZE> &t = staged[n];
            q.unstage(t.q), k.unstage(t.k);
            float sk = s.dot(k), sq = s.dot(q), decay = t.decay;
            float change = (t.v[own] - sk * decay * t.k_factor) * t.beta * t.k_factor, out = (sq * decay + change * t.qk) * t.q_factor;
            if (wanted < SIZE && threadIdx.x % ROW_LANES == 0) a.out[((u64)(first + n) * a.value_heads + blockIdx.y) * SIZE + row] = out;
            UNROLL for (int i = 0; i < Share<SIZE>::OWN; i++) s[i] = s[i] * decay + k[i] * change;
        }
    }
    if (wanted < SIZE) s.store(state);
}

// What one lane needs of a token, for row `row` of the whole state, which belongs to `head`.
template <int SIZE> struct ScanToken {
    Share<SIZE> written, read;
    float x, step, gate;

    DEVICE ScanToken(const SelectiveScanArgs &a, u64 token, int row, int head) {
        const float *mixed = a.mixed + token * (a.width + 2 * a.groups * SIZE);
        const float *of_group = mixed + a.width + head / (a.heads / a.groups) * SIZE;
        written.load(of_group), read.load(of_group + a.groups * SIZE);
        x = mixed[row], step = a.steps[token * a.stride + head], gate = a.gates[token * a.stride + row];
    }
};

// The grid is the rows of the state. The next token is loaded while this one is absorbed.
template <int SIZE> DEVICE void selective_scan(const SelectiveScanArgs &a, const Frame &frame) {
    // Rows past the end go along for the shuffles, and write nothing.
    int wanted = (blockIdx.x * blockDim.x + threadIdx.x) / ROW_LANES, row = min(wanted, a.width - 1), head = row / (a.width / a.heads);
    float *state = a.state + (u64)row * SIZE, rate = a.rates[head], offset = a.offsets[head], skip = a.skips[head];
    Share<SIZE> s;
    s.load(state, *(volatile int *)&control_of(frame)->position > 0 && wanted < a.width);
    Span span(frame);
    ScanToken<SIZE> next(a, 0, row, head);
    for (int token = 0; token < a.tokens; token++) {
        ScanToken<SIZE> t = next;
        if (token + 1 < a.tokens) next = ScanToken<SIZE>(a, token + 1, row, head);
        float step = softplus(t.step + offset), decay = expf(rate * step), change = t.x * step, sum = 0;
        UNROLL for (int n = 0; n < Share<SIZE>::OWN; n++) s[n] = s[n] * decay + t.written[n] * change, sum += s[n] * t.read[n];
        float out = (reduce_lanes<Sum, ROW_LANES>(sum) + skip * t.x) * silu(t.gate);
        if (wanted < a.width && threadIdx.x % ROW_LANES == 0) a.out[(u64)token * a.width + row] = out;
    }
    if (wanted < a.width) s.store(state);
}
