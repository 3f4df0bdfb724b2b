/* The elementwise functions of the decode pipeline; opset/reference.py has their formulas. */
#pragma once

#include "args.h"
#include "simd.h"

INLINE vf logistic(vf x) { return 1.0f / (1.0f + vexp(-x)); }
INLINE vf at_most(vf x, float limit) { return choose(x > limit, splat(limit), x); }

INLINE float dot_floats(const float *x, const float *y, int size) {
    vf sum = {0};
    for (int i = 0; i < size; i += LANES) sum += load_floats(x + i, size - i) * load_floats(y + i, size - i);
    return vsum(sum);
}

INLINE vf apply_map(MapFunction function, vf x, vf y) {
    switch (function) {
    case MAP_COPY: break;
    case MAP_SILU: return silu(x);
    case MAP_SWIGLU: return silu(x) * y;
    case MAP_MUL: return x * y;
    case MAP_ADD: return x + y;
    case MAP_GEGLU: return x * logistic(1.59576912f * x * (1.0f + 0.044715f * x * x)) * y; /* 1 + tanh z = 2 logistic 2z */
    case MAP_CLAMPEDSWIGLU: return at_most(x, 7) * logistic(1.702f * at_most(x, 7)) * (1.0f - at_most(-at_most(y, 7), 7));
    case MAP_SIGMOIDGATE: return x * logistic(y);
    case MAP_SOFTCAP: return y * (2.0f * logistic(2.0f * x / y) - 1.0f);
    case MAP_SQUAREDRELU: return choose(x < 0.0f, splat(0), x * x);
    case MAP_SCALEDSILU: return silu(x * y);
    }
    return x;
}
