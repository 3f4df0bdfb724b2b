// The elementwise functions of the decode pipeline.
#pragma once

#include "common.cuh"

// One thread per element.
DEVICE void map(const MapArgs &a, const Frame &frame) {
    Span span(frame);
    u32 at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < a.count) {
        float x = a.a[at], y = a.b ? a.b[a.period == a.count ? at : at % a.period] : 0;
        switch ((MapFunction)a.function) {
        case MAP_COPY: break;
        case MAP_SILU: x = silu(x); break;
        case MAP_SWIGLU: x = silu(x) * y; break;
        case MAP_MUL: x *= y; break;
        case MAP_ADD: x += y; break;
        }
        a.out[at] = x;
    }
}
