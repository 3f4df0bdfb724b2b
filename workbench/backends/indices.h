/* Integer arithmetic on the kernels' arguments that is the same in both back ends. */
#pragma once

#include "args.h"

/* The id of the batch's token `token`, or for a negative one that of an earlier token. */
static inline int ngram_token(const NgramArgs *a, int position, int token) {
    return token >= 0 ? a->ids[token] : position ? (int)a->state[-1 - token] : a->boundary;
}

static inline int ngram_row(const NgramArgs *a, int position, int token, int head) {
    int length = 2 + head / (a->heads / (a->length - 1)), is_cut = 0;
    unsigned long long hash = 0;
    for (int back = 0; back < length; back++) {
        int id = is_cut ? a->boundary : ngram_token(a, position, token - back);
        is_cut = back > 0 && id == a->boundary;
        hash ^= (unsigned long long)id * a->multipliers[back];
    }
    return a->offsets[head] + hash % a->sizes[head];
}

/* By one thread, once all rows are known. */
static inline void keep_last_tokens(const NgramArgs *a, int position) {
    for (int back = a->length - 2; back >= 0; back--) a->state[back] = ngram_token(a, position, a->tokens - 1 - back);
}

/* The batch's first token whose position leaves the remainder `phase` by the dilation. */
static inline int first_in_phase(const ConvolutionArgs *a, int position, int phase) {
    return (phase + a->dilation - position % a->dilation) % a->dilation;
}

/* What one token of sparse attention reads: `count` positions, ascending. Its chosen pools come first. */
typedef struct {
    const float *pools;
    int pool, in_pools, tail, count;
} Selected;

static inline Selected selected_by(const AttentionArgs *a, int token, int position) {
    int complete = (position + 1) / a->pool, tail = complete * a->pool;
    int in_pools = (complete < a->chosen ? complete : a->chosen) * a->pool;
    Selected s = {a->selection + (long long)token * a->chosen, a->pool, in_pools, tail, in_pools + position + 1 - tail};
    return s;
}

static inline int selected_position(const Selected *s, int index) {
    return index < s->in_pools ? (int)s->pools[index / s->pool] * s->pool + index % s->pool : s->tail + index - s->in_pools;
}

/* The number of pools that a token's indexer must score: none while it chooses them all. */
static inline int pools_to_score(const IndexerArgs *a, int position) {
    int complete = a->pool ? (position + 1) / a->pool : 0;
    return complete > a->chosen ? complete : 0;
}
