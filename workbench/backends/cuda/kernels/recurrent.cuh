// The gated delta net. Tokens follow each other, so threads share out the state, and hold it in registers.
#pragma once

#include "map.cuh"

// One thread per channel. Short filters are padded with zeros on the old side.
DEVICE void convolution(const ConvolutionArgs &a, const Frame &frame) {
    constexpr int AT_ONCE = 8;  // tokens whose loads are in flight together
    Span span(frame);
    int channel = blockIdx.x * blockDim.x + threadIdx.x, skipped = MAX_TAPS - a.taps;
    if (channel < a.channels) {
        bool resumes = control_of(frame)->position > 0;
        float weights[MAX_TAPS], seen[MAX_TAPS];
        UNROLL for (int i = 0; i < MAX_TAPS; i++) {
            weights[i] = i >= skipped ? a.weights[channel * a.taps + i - skipped] : 0;
            seen[i] = resumes && i > skipped ? a.state[(i - skipped - 1) * a.channels + channel] : 0;
        }
        for (int first = 0; first < a.tokens; first += AT_ONCE) {
            float x[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; n++) x[n] = first + n < a.tokens ? a.x[(u64)(first + n) * a.channels + channel] : 0;
            UNROLL for (int n = 0; n < AT_ONCE; n++) if (first + n < a.tokens) {
                float sum = 0;
                UNROLL for (int i = 0; i < MAX_TAPS; i++) {
                    seen[i] = i + 1 < MAX_TAPS ? seen[(i + 1) % MAX_TAPS] : x[n];
                    sum += seen[i] * weights[i];
                }
                a.out[(u64)(first + n) * a.channels + channel] = silu(sum);
            }
        }
        UNROLL for (int i = 1; i < MAX_TAPS; i++) if (i > skipped) a.state[(i - skipped - 1) * a.channels + channel] = seen[i];
    }
}

constexpr int ROW_LANES = 8;  // that share a row of the state

// What one lane needs of a token, for row `row` of value head blockIdx.y.
template <int SIZE> struct DeltaToken {
    static constexpr int OWN = ceil_div(SIZE, ROW_LANES);
    float q[OWN], k[OWN], v, alpha, beta;

    static DEVICE int column(int n) { return n * ROW_LANES + threadIdx.x % ROW_LANES; }
    static DEVICE bool exists(int n) { return SIZE % ROW_LANES == 0 || column(n) < SIZE; }

    DEVICE DeltaToken(const DeltaRuleArgs &a, u64 token, int row) {
        const float *mixed = a.mixed + token * (2 * a.key_heads + a.value_heads) * SIZE;
        const float *query = mixed + KEY_HEAD_OF(&a, blockIdx.y) * SIZE, *key = query + a.key_heads * SIZE;
        UNROLL for (int n = 0; n < OWN; n++) q[n] = exists(n) ? query[column(n)] : 0, k[n] = exists(n) ? key[column(n)] : 0;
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
    float *state = a.state + ((u64)blockIdx.y * SIZE + row) * SIZE, s[Token::OWN];
    float rate = a.rates[blockIdx.y], offset = a.offsets[blockIdx.y];
    UNROLL for (int n = 0; n < Token::OWN; n++) s[n] = resumes && Token::exists(n) ? state[Token::column(n)] : 0;
    Token next(a, 0, row);
    for (int token = 0; token < a.tokens; token++) {
        Token t = next;
        if (token + 1 < a.tokens) next = Token(a, token + 1, row);
        float qq = 0, kk = 0, qk = 0, sq = 0, sk = 0;
        UNROLL for (int n = 0; n < Token::OWN; n++)
            qq += t.q[n] * t.q[n], kk += t.k[n] * t.k[n], qk += t.q[n] * t.k[n], sq += s[n] * t.q[n], sk += s[n] * t.k[n];
        auto total = [](float part) { return reduce_lanes<Sum, ROW_LANES>(part); };
        float q_factor = rsqrtf((total(qq) + a.epsilon) * SIZE), k_factor = rsqrtf(total(kk) + a.epsilon);
        float step = t.alpha + offset, decay = expf(rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))));
        float change = (t.v - total(sk) * decay * k_factor) * logistic(t.beta) * k_factor;
        float out = (total(sq) * decay + change * total(qk)) * q_factor;
        if (wanted < SIZE && threadIdx.x % ROW_LANES == 0) a.out[((u64)token * a.value_heads + blockIdx.y) * SIZE + row] = out;
        UNROLL for (int n = 0; n < Token::OWN; n++) s[n] = s[n] * decay + t.k[n] * change;
    }
    UNROLL for (int n = 0; n < Token::OWN; n++) if (wanted < SIZE && Token::exists(n)) state[Token::column(n)] = s[n];
}
