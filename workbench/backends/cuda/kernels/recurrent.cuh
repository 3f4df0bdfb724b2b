// The gated delta net and Mamba-2. Tokens follow each other, so threads share out the state, and hold it in registers.
#pragma once

#include "indices.h"
#include "map.cuh"

// One thread per channel and phase (blockIdx.y): the positions of one phase meet only each other.
// Short filters are padded with zeros on the old side.
DEVICE void convolution(const ConvolutionArgs &a, const Frame &frame) {
    constexpr int AT_ONCE = 8;  // tokens whose loads are in flight together
    Span span(frame);
    int channel = blockIdx.x * blockDim.x + threadIdx.x, skipped = MAX_TAPS - a.taps;
    if (channel < a.channels) {
        int position = control_of(frame)->position;
        float *state = a.state + (u64)blockIdx.y * (a.taps - 1) * a.channels + channel;
        float weights[MAX_TAPS], seen[MAX_TAPS], bias = a.bias ? a.bias[channel] : 0;
        UNROLL for (int i = 0; i < MAX_TAPS; i++) {
            weights[i] = i >= skipped ? a.weights[channel * a.taps + i - skipped] : 0;
            seen[i] = position > 0 && i > skipped ? state[(i - skipped - 1) * a.channels] : 0;
        }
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

constexpr int ROW_LANES = 8;  // that share a row of the state

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// One lane's share of SIZE numbers, padded with zeros.
template <int SIZE> struct Share {
    static constexpr int OWN = ceil_div(SIZE, ROW_LANES);
    float x[OWN];

    static DEVICE int column(int n) { return n * ROW_LANES + threadIdx.x % ROW_LANES; }
    static DEVICE bool exists(int n) { return SIZE % ROW_LANES == 0 || column(n) < SIZE; }
    DEVICE float &operator[](int n) { return x[n]; }

    DEVICE void load(const float *row, bool is_wanted = true) {
        UNROLL for (int n = 0; n < OWN; n++) x[n] = is_wanted && exists(n) ? row[column(n)] : 0;
    }
    DEVICE void store(float *row) const {
        UNROLL for (int n = 0; n < OWN; n++) if (exists(n)) row[column(n)] = x[n];
    }
};

// What one lane needs of a token, for row `row` of value head blockIdx.y.
template <int SIZE> struct DeltaToken {
    static constexpr int OWN = Share<SIZE>::OWN;
    Share<SIZE> q, k;
    float v, alpha, beta;

    DEVICE DeltaToken(const DeltaRuleArgs &a, u64 token, int row) {
        const float *mixed = a.mixed + token * (2 * a.key_heads + a.value_heads) * SIZE;
        const float *query = mixed + KEY_HEAD_OF(&a, blockIdx.y) * SIZE, *key = query + a.key_heads * SIZE;
        q.load(query), k.load(key);
        v = mixed[(2 * a.key_heads + blockIdx.y) * SIZE + row];
        alpha = a.alpha[token * a.value_heads + blockIdx.y], beta = a.beta[token * a.value_heads + blockIdx.y];
    }
};

// The grid is (rows of the state, value head). The next token is loaded while this one is absorbed, and
// S q after the change follows from S q before it, so a token waits for one round of shuffles.
template <int SIZE> DEVICE void delta_rule(const DeltaRuleArgs &a, const Frame &frame) {
    typedef DeltaToken<SIZE> Token;
    Span span(frame);
    // Rows past the end go along for the shuffles, and write nothing.
    int wanted = (blockIdx.x * blockDim.x + threadIdx.x) / ROW_LANES, row = min(wanted, SIZE - 1);
    bool resumes = control_of(frame)->position > 0 && wanted < SIZE;
    float *state = a.state + ((u64)blockIdx.y * SIZE + row) * SIZE;
    float rate = a.rates[blockIdx.y], offset = a.offsets[blockIdx.y];
    Share<SIZE> s;
    s.load(state, resumes);
    Token next(a, 0, row);
    for (int token = 0; token < a.tokens; token++) {
        Token t = next;
        if (token + 1 < a.tokens) next = Token(a, token + 1, row);
        float qq = 0, kk = 0, qk = 0, sq = 0, sk = 0;
        UNROLL for (int n = 0; n < Token::OWN; n++)
            qq += t.q[n] * t.q[n], kk += t.k[n] * t.k[n], qk += t.q[n] * t.k[n], sq += s[n] * t.q[n], sk += s[n] * t.k[n];
        auto total = [](float part) { return reduce_lanes<Sum, ROW_LANES>(part); };
        float q_factor = rsqrtf((total(qq) + a.epsilon) * SIZE), k_factor = rsqrtf(total(kk) + a.epsilon);
        float decay = expf(rate * softplus(t.alpha + offset));
        float change = (t.v - total(sk) * decay * k_factor) * logistic(t.beta) * k_factor;
        float out = (total(sq) * decay + change * total(qk)) * q_factor;
        if (wanted < SIZE && threadIdx.x % ROW_LANES == 0) a.out[((u64)token * a.value_heads + blockIdx.y) * SIZE + row] = out;
        UNROLL for (int n = 0; n < Token::OWN; n++) s[n] = s[n] * decay + t.k[n] * change;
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
    Span span(frame);
    // Rows past the end go along for the shuffles, and write nothing.
    int wanted = (blockIdx.x * blockDim.x + threadIdx.x) / ROW_LANES, row = min(wanted, a.width - 1), head = row / (a.width / a.heads);
    float *state = a.state + (u64)row * SIZE, rate = a.rates[head], offset = a.offsets[head], skip = a.skips[head];
    Share<SIZE> s;
    s.load(state, control_of(frame)->position > 0 && wanted < a.width);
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
