// RMS norm and RoPE of one attention head, by one warp.
#pragma once

#include "common.cuh"

// By one thread, before the head itself is there. A token's other weights have displaced these from L2.
DEVICE void request_head(const HeadArgs &h, int size) {
    if (h.norm) prefetch(h.norm, size * sizeof(float));
    prefetch(h.frequencies, h.pairs * sizeof(float));
}

// Calls `emit(index, value)` once for each element.
template <class Emit> DEVICE void prepare_head(const HeadArgs &h, int position, const float *x, int size, Emit emit) {
    float factor = 1;
    if (h.norm) {
        float squares = 0;
        for (int i = lane_id(); i < size; i += WARP) squares += x[i] * x[i];
        factor = inverse_rms(reduce_lanes<Sum>(squares), size, h.epsilon);
    }
    if (h.temperature != 0) factor *= 1 + h.temperature * logf((float)(1 + position / h.temperature_length));
    auto element = [&](int i) { return h.norm ? x[i] * factor * h.norm[i] : x[i] * factor; };
    for (int base = lane_id(); base < h.pairs; base += 2 * WARP) {
        // Two pairs are loaded before either is stored, so that a head of 128 waits for memory once.
        float frequency[2], a[2], b[2];
        int step = h.adjacent ? 2 : 1, partner = h.adjacent ? 1 : h.pairs;
        UNROLL for (int n = 0; n < 2; n++) {
            int i = min(base + n * WARP, h.pairs - 1);
            frequency[n] = h.frequencies[i], a[n] = element(h.first + i * step), b[n] = element(h.first + i * step + partner);
        }
        UNROLL for (int n = 0; n < 2; n++) {
            int i = base + n * WARP;
            if (i >= h.pairs) break;
            // Reduced in double: in float the angle would be off by 0.002 at position 32,768.
            double laps = position * (double)frequency[n] * 0.15915494309189535;
            float sine, cosine;
            sincospif(2 * (float)(laps - rint(laps)), &sine, &cosine);
            emit(h.first + i * step, (a[n] * cosine - b[n] * sine) * h.magnitude);
            emit(h.first + i * step + partner, (a[n] * sine + b[n] * cosine) * h.magnitude);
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
