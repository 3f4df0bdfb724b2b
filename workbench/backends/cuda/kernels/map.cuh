// Kernels in which a number of the output depends on one place of each input.
#pragma once

#include "common.cuh"

DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }

// The functions that a linear op can apply to its gate and up; opset/reference.py has their formulas.
DEVICE float apply_gate(int function, float gate, float up) {
    float slope = 1;
    if (function == MAP_GEGLU) slope = 1.59576912f * (1 + 0.044715f * gate * gate);  // 1 + tanh z = 2 logistic 2z
    if (function == MAP_CLAMPEDSWIGLU) slope = 1.702f, gate = gate > 7 ? 7 : gate, up = (up > 7 ? 7 : up < -7 ? -7 : up) + 1;
    return gate / (1 + expf(-slope * gate)) * up;
}

// One thread per element.
DEVICE void map(const MapArgs &a, const Frame &frame) {
    Span span(frame);
    u32 at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < a.count) {
        float x = a.a[at], y = !a.b ? a.constant : a.b[a.spread ? at / a.period : a.period == a.count ? at : at % a.period];
        switch ((MapFunction)a.function) {
        case MAP_COPY: break;
        case MAP_SILU: x = silu(x); break;
        case MAP_MUL: x *= y; break;
        case MAP_ADD: x += y; break;
        case MAP_SIGMOIDGATE: x *= logistic(y); break;
        case MAP_SOFTCAP: x = y * tanhf(x / y); break;
        case MAP_SQUAREDRELU: x = x < 0 ? 0 : x * x; break;
        case MAP_SCALEDSILU: x = silu(x * y); break;
        default: x = apply_gate(a.function, x, y);
        }
        a.out[at] = x;
    }
}

// One thread per element.
DEVICE void splice(const SpliceArgs &a, const Frame &frame) {
    Span span(frame);
    u32 at = blockIdx.x * blockDim.x + threadIdx.x, first = a.parts[0].count, size = first + a.parts[1].count;
    u64 run = at / size, i = at % size;
    if (run < a.runs) a.out[at] = i < first ? a.parts[0].x[run * a.parts[0].stride + i] : a.parts[1].x[run / a.repeats * a.parts[1].stride + i - first];
}
