/* The indexer of sparse attention, in three phases: store and pool the keys, score the pools, choose the best. */
#include "cache.h"
#include "functions.h"
#include "heads.h"
#include "indices.h"

#define TASK_POOLS 64
#define TASK_TOKENS 16 /* which share the widening of a pooled key */

/* Stores the batch's keys that lie in the pool from `first`, and their mean if that completes it. */
static void fill_pool(const IndexerArgs *a, Turns *turns, int position, int first) {
    int end = first + max_int(a->pool, 1), batch_end = position + a->tokens;
    for (int p = max_int(first, position); p < min_int(end, batch_end); p++)
        store_row(&a->keys, p, a->size, a->k + (size_t)(p - position) * a->size);
    if (!a->pool || end > batch_end) return;
    float mean[MAX_HEAD_SIZE] = {0}, key[MAX_HEAD_SIZE];
    for (int p = first; p < end; p++) {
        load_row(&a->keys, p, a->size, key);
        for (int i = 0; i < a->size; i++) mean[i] += key[i] / a->pool;
    }
    prepare_head(&a->k_head, turns, first, mean, a->size, key);
    store_row(&a->pooled, end - 1, a->size, key);
}

static void score_pools(const IndexerArgs *a, int position, int first_token, int first_pool) {
    int end_token = min_int(a->tokens, first_token + TASK_TOKENS);
    int end_pool = min_int(pools_to_score(a, position + end_token - 1), first_pool + TASK_POOLS);
    for (int pool = first_pool; pool < end_pool; pool++) {
        float key[MAX_HEAD_SIZE];
        load_row(&a->pooled, (pool + 1) * a->pool - 1, a->size, key);
        for (size_t token = first_token; token < end_token; token++) {
            float score = 0;
            for (int head = 0; head < a->heads; head++) {
                float product = dot_floats(a->queries + (token * a->heads + head) * a->size, key, a->size);
                score += product > 0 ? product : 0;
            }
            a->scores[token * a->most_pools + pool] = score;
        }
    }
}

/* No score is negative, so their bits are in the same order. The least chosen one is found a byte at a time. */
static void choose_pools(const uint32_t *scores, int count, int chosen, float *out) {
    uint32_t least = 0, known = 0;
    int ties = chosen; /* how many are still to be chosen of those that start as `least` does */
    for (int shift = 24; shift >= 0; known |= 255u << shift, shift -= 8) {
        int counts[256] = {0};
        uint32_t byte = 255;
        for (int i = 0; i < count; i++) counts[scores[i] >> shift & 255] += (scores[i] & known) == least;
        while (counts[byte] < ties) ties -= counts[byte--];
        least |= byte << shift;
    }
    for (int i = 0; i < count; i++)
        if (scores[i] > least || (scores[i] == least && ties-- > 0)) *out++ = i;
}

void indexer(Worker *w, const IndexerArgs *a) {
    Turns turns = {0};
    int position = w->position, step = max_int(a->pool, 1), last = position + a->tokens - 1;
    FOR_SHARE(i, w, last / step - position / step + 1) fill_pool(a, &turns, position, (position / step + i) * step);
    int pieces = ceil_div(pools_to_score(a, last), TASK_POOLS);
    if (pieces) {
        prepare_heads(w, &a->q_head, a->q, a->tokens, a->heads, a->size, a->queries);
        barrier(w);
        FOR_TASKS(task, w, ceil_div(a->tokens, TASK_TOKENS) * pieces)
            score_pools(a, position, task / pieces * TASK_TOKENS, task % pieces * TASK_POOLS);
        barrier(w);
    }
    FOR_TASKS(token, w, a->tokens) {
        float *out = a->out + (size_t)token * a->chosen;
        int count = pools_to_score(a, position + token);
        if (count) choose_pools((const uint32_t *)a->scores + (size_t)token * a->most_pools, count, a->chosen, out);
        else for (int i = 0; i < a->chosen; i++) out[i] = i;
    }
}
