/* RoPE, and causal attention over an f16 or q8_0 cache.
 *
 * The query heads that share a KV head, over all tokens, form the rows of one problem, so each key and
 * value is widened once for four rows. Softmax runs online over blocks of positions. One token has too
 * few rows to occupy the workers, so its context is split and the pieces are merged afterwards. A block
 * ends where the cache wraps around.
 */
#include "cache.h"
#include "heads.h"

#define TASK_ROWS 32
#define ROWS 4 /* at once */
#define BLOCK 64
#define KEYS (LANES == 16 ? 4 : 2) /* at once */
#define VALUE_VECTORS (REGISTERS / 8)
#define MIN_SPLIT 128   /* positions */
#define TOKEN_TASKS 256 /* enough to even out the workers; each costs a partial result */

/* A row's running softmax: the result so far is sum / total, with weights exp(score - top). */
typedef struct {
    float sum[MAX_HEAD_SIZE];
    vf total;
    float top;
} Running;

_Static_assert(TASK_ROWS * sizeof(Running) <= SCRATCH_BYTES, "a task's rows must fit");

INLINE int share_start(const Worker *w, int total, int index) { return (int64_t)total * index / w->count; }

/* An even share rather than tasks: neighbouring heads have the same position, and so the same turns. */
#define FOR_SHARE(i, w, total) for (int i = share_start(w, total, w->index); i < share_start(w, total, w->index + 1); i++)

void rope(Worker *w, const RopeArgs *a) {
    Turns turns = {0};
    FOR_SHARE(i, w, a->tokens * a->heads) {
        size_t at = (size_t)i * a->head_size;
        prepare_head(&a->head, &turns, w->position + i / a->heads, a->x + at, a->head_size, a->out + at);
    }
}

static void prepare(Worker *w, const AttentionArgs *a) {
    Turns turns = {0};
    FOR_SHARE(i, w, a->tokens * a->heads) {
        size_t at = (size_t)i * a->head_size;
        prepare_head(&a->q_head, &turns, w->position + i / a->heads, a->q + at, a->head_size, a->workspace + at);
    }
    FOR_SHARE(i, w, a->new_tokens * a->kv_heads) {
        int position = w->position + a->tokens - a->new_tokens + i / a->kv_heads;
        size_t slot = (size_t)(i % a->kv_heads) * a->capacity + position % a->capacity;
        float key[MAX_HEAD_SIZE];
        prepare_head(&a->k_head, &turns, position, a->k + (size_t)i * a->head_size, a->head_size, key);
        store_row(&a->keys, slot, a->head_size, key);
        if (a->v) store_row(&a->values, slot, a->value_size, a->v + (size_t)i * a->value_size);
    }
    barrier(w);
}

INLINE void add_scores(int is_q8, const Cache *cache, const float *const q[ROWS], const size_t k[KEYS], int at, int count,
                       vf dots[ROWS * KEYS]) {
    vf keys[KEYS];
    UNROLL for (int n = 0; n < KEYS; n++) keys[n] = load_cache(is_q8, cache, k[n] + at, count);
    UNROLL for (int r = 0; r < ROWS; r++) {
        vf query = load_floats(q[r] + at, count);
        UNROLL for (int n = 0; n < KEYS; n++) dots[r * KEYS + n] += query * keys[n];
    }
}

/* The block's values are requested here, and the next block's keys while those are mixed, so memory never rests. */
INLINE void score_block(int is_q8, int size, const AttentionArgs *a, const float *const q[ROWS], size_t slot, int count,
                        float scores[ROWS][BLOCK]) {
    const char *ahead = row_address(&a->values, slot);
    for (int p = 0; p < count; p += KEYS) {
        size_t k[KEYS];
        UNROLL for (int n = 0; n < KEYS; n++) k[n] = (slot + min_int(p + n, count - 1)) * size;
        vf dots[ROWS * KEYS] = {0};
        int d = 0;
        _Pragma("GCC unroll 4") for (; d + LANES <= size; d += LANES) {
            prefetch_next(is_q8, &ahead, KEYS * LANES);
            add_scores(is_q8, &a->keys, q, k, d, LANES, dots);
        }
        if (d < size) add_scores(is_q8, &a->keys, q, k, d, size - d, dots);
#ifdef HAVE_AVX512
        vf sums = sum_each16(dots) * a->scale;
#else
        f32x8 folded[ROWS * KEYS];
        UNROLL for (int i = 0; i < ROWS * KEYS; i++) folded[i] = fold8(dots[i]);
        f32x8 sums = sum_each(folded) * a->scale;
#endif
        UNROLL for (int r = 0; r < ROWS; r++) memcpy(&scores[r][p], (float *)&sums + KEYS * r, KEYS * sizeof(float));
    }
}

/* Turns the scores from `hidden` up to `visible` into weights, and returns the factor for what was summed before. */
INLINE float soften(Running *row, float scores[BLOCK], int hidden, int visible) {
    for (int p = 0; p < min_int(hidden, BLOCK); p++) scores[p] = -INFINITY;
    for (int p = max_int(visible, 0); p < BLOCK; p++) scores[p] = -INFINITY;
    vf tops = splat(row->top);
    UNROLL for (int p = 0; p < BLOCK; p += LANES) tops = vmax(tops, LOAD(vf, scores + p));
    float top = largest(tops), decay = top == row->top ? 1 : expf(row->top - top);
    row->top = top;
    row->total *= decay;
    UNROLL for (int p = 0; p < BLOCK; p += LANES) {
        vf weights = vexp(LOAD(vf, scores + p) - top);
        STORE(scores + p, weights);
        row->total += weights;
    }
    return decay;
}

INLINE void mix_some(int is_q8, int vectors, int lanes, const Cache *values, size_t slot, int count, int at,
                     const char **ahead, const float weights[ROWS][BLOCK], const float decay[ROWS], Running *rows) {
    vf sums[ROWS][VALUE_VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] = LOAD(vf, rows[r].sum + at + v * LANES) * decay[r];
    for (int p = 0; p < count; p++) {
        prefetch_next(is_q8, ahead, vectors * LANES);
        UNROLL for (int v = 0; v < vectors; v++) {
            vf value = load_cache(is_q8, values, (slot + p) * values->stride + at + v * LANES, lanes);
            UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] += value * weights[r][p];
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vectors; v++)
        STORE(rows[r].sum + at + v * LANES, sums[r][v]);
}

INLINE void mix_block(int is_q8, const AttentionArgs *a, size_t slot, int count, const float weights[ROWS][BLOCK],
                      const float decay[ROWS], Running *rows) {
    const char *ahead = row_address(&a->keys, slot + count);
    int at = 0, size = a->value_size;
    for (; at + VALUE_VECTORS * LANES <= size; at += VALUE_VECTORS * LANES)
        mix_some(is_q8, VALUE_VECTORS, LANES, &a->values, slot, count, at, &ahead, weights, decay, rows);
    for (; at < size; at += LANES) mix_some(is_q8, 1, size - at, &a->values, slot, count, at, &ahead, weights, decay, rows);
}

/* Row r of a KV head is token r / group; this is its index among all [tokens][heads]. */
INLINE size_t head_index(const AttentionArgs *a, int kv_head, int row) {
    int group = a->heads / a->kv_heads;
    return (size_t)(row / group) * a->heads + kv_head * group + row % group;
}

static void attend(const AttentionArgs *a, int position, int kv_head, int first_row, int count, int from, int to,
                   Running *rows) {
    int group = a->heads / a->kv_heads;
    for (int r = 0; r < ceil_div(count, ROWS) * ROWS; r++) {
        memset(rows[r].sum, 0, ceil_div(a->value_size, LANES) * sizeof(vf));
        rows[r].total = splat(0);
        rows[r].top = -1e30f;
    }
    for (int start = from, length; start < to; start += length) {
        size_t slot = (size_t)kv_head * a->capacity + start % a->capacity;
        length = min_int(min_int(BLOCK, to - start), a->capacity - start % a->capacity);
        for (int r = 0; r < count; r += ROWS) {
            const float *q[ROWS];
            int hidden[ROWS], visible[ROWS];
            float scores[ROWS][BLOCK], decay[ROWS];
            for (int i = 0; i < ROWS; i++) {
                int row = first_row + min_int(r + i, count - 1);
                q[i] = a->workspace + head_index(a, kv_head, row) * a->head_size;
                hidden[i] = position + row / group + 1 - start - a->window;
                visible[i] = min_int(length, hidden[i] + a->window);
            }
            if (visible[ROWS - 1] <= 0 || hidden[0] >= length) continue;
            if (a->keys.scales) score_block(1, a->head_size, a, q, slot, visible[ROWS - 1], scores);
            else if (a->head_size == 128) score_block(0, 128, a, q, slot, visible[ROWS - 1], scores);
            else score_block(0, a->head_size, a, q, slot, visible[ROWS - 1], scores);
            for (int i = 0; i < ROWS; i++) decay[i] = soften(&rows[r + i], scores[i], hidden[i], visible[i]);
            if (a->values.scales) mix_block(1, a, slot, visible[ROWS - 1], scores, decay, rows + r);
            else mix_block(0, a, slot, visible[ROWS - 1], scores, decay, rows + r);
        }
    }
}

INLINE float sink_weight(const AttentionArgs *a, size_t head, float top) {
    return a->sinks ? expf(a->sinks[head % a->heads] - top) : 0;
}

/* A partial result is [value_size] sums, then their top and their total. */
static void merge(const AttentionArgs *a, int head, const float *partials, int splits) {
    int size = a->value_size;
    float top = -INFINITY, *out = a->out + head * size;
    for (int s = 0; s < splits; s++) top = fmaxf(top, partials[s * (size + 2) + size]);
    float total = sink_weight(a, head, top);
    memset(out, 0, size * sizeof(float));
    for (int s = 0; s < splits; s++, partials += size + 2) {
        float weight = expf(partials[size] - top);
        total += weight * partials[size + 1];
        for (int d = 0; d < size; d++) out[d] += weight * partials[d];
    }
    for (int d = 0; d < size; d++) out[d] /= total;
}

void attention(Worker *w, const AttentionArgs *a) {
    prepare(w, a);
    int group = a->heads / a->kv_heads, size = a->value_size, oldest = max_int(w->position + 1 - a->window, 0);
    int seen = w->position + a->tokens - oldest;
    int most_splits = min_int(MAX_SPLITS, ceil_div(TOKEN_TASKS, a->kv_heads));
    int length = a->tokens > 1 ? seen : max_int(MIN_SPLIT, ceil_div(seen, most_splits * BLOCK) * BLOCK);
    int splits = ceil_div(seen, length), tiles = ceil_div(a->tokens * group, TASK_ROWS);
    float *partials = a->workspace + (size_t)a->tokens * a->heads * a->head_size;
    Running *rows = w->scratch;
    FOR_TASKS(task, w, a->kv_heads * tiles * splits) {
        int split = task % splits, first_row = task / splits % tiles * TASK_ROWS, kv_head = task / splits / tiles;
        int count = min_int(TASK_ROWS, a->tokens * group - first_row);
        int start = max_int(oldest + split * length, w->position + first_row / group + 1 - a->window);
        int end = min_int(oldest + (split + 1) * length, w->position + (first_row + count - 1) / group + 1);
        attend(a, w->position, kv_head, first_row, count, start, end, rows);
        for (int r = 0; r < count; r++) {
            size_t head = head_index(a, kv_head, first_row + r);
            float total = vsum(rows[r].total);
            if (splits == 1) {
                total += sink_weight(a, head, rows[r].top);
                for (int d = 0; d < size; d++) a->out[head * size + d] = rows[r].sum[d] * (1 / total);
                continue;
            }
            float *partial = partials + (head * splits + split) * (size + 2);
            memcpy(partial, rows[r].sum, size * sizeof(float));
            partial[size] = rows[r].top;
            partial[size + 1] = total;
        }
    }
    if (splits == 1) return;
    barrier(w);
    FOR_SHARE(head, w, a->heads) merge(a, head, partials + head * splits * (size + 2), splits);
}
