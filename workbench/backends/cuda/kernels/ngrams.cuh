// The rows of an n-gram table that a batch reads. A gather follows.
#pragma once

#include "common.cuh"
#include "indices.h"

// One block, since the state may only change once all have read it.
DEVICE void ngrams(const NgramArgs &a, const Frame &frame) {
    Span span(frame);
    int position = control_of(frame)->position, *rows = (int *)a.rows.ids;
    for (int i = threadIdx.x; i < a.tokens * a.heads; i += blockDim.x) rows[i] = ngram_row(&a, position, i / a.heads, i % a.heads);
    __syncthreads();
    if (threadIdx.x == 0) keep_last_tokens(&a, position);
}
