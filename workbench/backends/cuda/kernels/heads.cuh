// RMS norm and RoPE of one attention head, by one warp.
#pragma once

#include "common.cuh"

// The cosine and the sine of a pair's angle.
DEVICE float2 turn_of(const HeadArgs &h, int position, int pair) {
    // Reduced in double: in float the angle would be off by 0.002 at position 32,768.
    double laps = position * (double)h.frequencies[pair] * 0.15915494309189535;
    float2 turn;
    sincospif(2 * (float)(laps - rint(laps)), &turn.y, &turn.x);
    return turn;
}

// What a block can work out for heads of SIZE at one position before they are there. It lies in shared memory.
template <int SIZE> struct HeadTables {
    float2 turns[ceil_div(SIZE, 2)];
    float norm[SIZE];

    DEVICE void fill(const HeadArgs &h, int position, int thread, int threads) {
        for (int i = thread; i < SIZE; i += threads) {
            float weight = h.norm ? h.norm[i] : 1;
            if (i < h.pairs) turns[i] = turn_of(h, position, i);
            norm[i] = weight;
        }
    }
};

// Calls `emit(index, value)` once for each element. `weight(index)` is the norm's, and `turn(pair)` as turn_of.
template <class Weight, class Turn, class Emit>
DEVICE void prepare_head(const HeadArgs &h, int position, const float *x, int size, Weight weight, Turn turn, Emit emit) {
    float factor = 1;
    if (h.norm) {
        float squares = 0;
        for (int i = lane_id(); i < size; i += WARP) squares += x[i] * x[i];
        factor = inverse_rms(reduce_lanes<Sum>(squares), size, h.epsilon);
    }
    if (h.temperature != 0) factor *= 1 + h.temperature * logf((float)(1 + position / h.temperature_length));
    auto element = [&](int i) { return x[i] * factor * weight(i); };
    for (int base = lane_id(); base < h.pairs; base += 2 * WARP) {
        // Two pairs are loaded before either is stored, so that a head of 128 waits for memory once.
        float2 turns[2];
        float a[2], b[2];
        int step = h.adjacent ? 2 : 1, partner = h.adjacent ? 1 : h.pairs;
        UNROLL for (int n = 0; n < 2; n++) {
            int i = min(base + n * WARP, h.pairs - 1);
            a[n] = element(h.first + i * step), b[n] = element(h.first + i * step + partner), turns[n] = turn(i);
        }
        UNROLL for (int n = 0; n < 2; n++) {
            int i = base + n * WARP;
            if (i >= h.pairs) break;
            emit(h.first + i * step, (a[n] * turns[n].x - b[n] * turns[n].y) * h.magnitude);
            emit(h.first + i * step + partner, (a[n] * turns[n].y + b[n] * turns[n].x) * h.magnitude);
        }
    }
    int unrotated = size - 2 * h.pairs;
    auto place = [&](int i) { return i < h.first ? i : i + 2 * h.pairs; };
    for (int base = lane_id(); base < unrotated; base += 4 * WARP) {
        float rest[4];
        UNROLL for (int n = 0; n < 4; n++) rest[n] = element(place(min(base + n * WARP, unrotated - 1)));
        UNROLL for (int n = 0; n < 4; n++) if (base + n * WARP < unrotated) emit(place(base + n * WARP), rest[n]);
    }
}

template <class Emit> DEVICE void prepare_head(const HeadArgs &h, int position, const float *x, int size, Emit emit) {
    auto weight = [&](int i) { return h.norm ? h.norm[i] : 1; };
    prepare_head(h, position, x, size, weight, [&](int pair) { return turn_of(h, position, pair); }, emit);
}

template <int SIZE, class Emit> DEVICE void prepare_head(const HeadArgs &h, int position, const float *x, const HeadTables<SIZE> &tables, Emit emit) {
    prepare_head(h, position, x, SIZE, [&](int i) { return tables.norm[i]; }, [&](int pair) { return tables.turns[pair]; }, emit);
}
