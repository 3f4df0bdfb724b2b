/* RoPE, and causal attention over a KV cache.
 *
 * The query heads that share a KV head, over all tokens, form the rows of one problem, so each key and
 * value is widened once for four rows. Softmax runs online over blocks of positions. One token has too
 * few rows to occupy the workers, so its context is split and the pieces are merged afterwards. A block
 * ends where the cache wraps around. In sparse attention a task has one token, whose positions are gathered first.
 */
#include "cache.h"
#include "heads.h"
#include "indices.h"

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

/* A block of the keys or the values that sparse attention reads, side by side. */
typedef struct {
    _Alignas(64) uint16_t data[BLOCK * MAX_HEAD_SIZE];
    uint16_t scales[BLOCK * MAX_HEAD_SIZE / KV_GROUP];
} Gathered;

typedef struct {
    Running rows[TASK_ROWS];
    Gathered keys, values;
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "a task's rows must fit");

void rope(Worker *w, const RopeArgs *a) { prepare_heads(w, &a->head, a->x, a->tokens, a->heads, a->head_size, a->out); }

static void prepare(Worker *w, const AttentionArgs *a) {
    prepare_heads(w, &a->q_head, a->q, a->tokens, a->heads, a->head_size, a->workspace);
    Turns turns = {0};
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

INLINE void add_scores(int type, const Cache *cache, const float *const q[ROWS], const size_t k[KEYS], int at, int count,
                       vf dots[ROWS * KEYS]) {
    vf keys[KEYS];
    UNROLL for (int n = 0; n < KEYS; n++) keys[n] = load_cache(type, cache, k[n] + at, count);
    UNROLL for (int r = 0; r < ROWS; r++) {
        vf query = load_floats(q[r] + at, count);
        UNROLL for (int n = 0; n < KEYS; n++) dots[r * KEYS + n] += query * keys[n];
    }
}

/* The block's values are requested here, and the next block's keys while those are mixed, so memory never rests. */
INLINE void score_block(int type, int size, const AttentionArgs *a, const float *const q[ROWS], size_t slot, int count,
                        float scores[ROWS][BLOCK]) {
    const char *ahead = row_address(&a->values, slot);
    for (int p = 0; p < count; p += KEYS) {
        size_t k[KEYS];
        UNROLL for (int n = 0; n < KEYS; n++) k[n] = (slot + min_int(p + n, count - 1)) * size;
        vf dots[ROWS * KEYS] = {0};
        int d = 0;
        _Pragma("GCC unroll 4") for (; d + LANES <= size; d += LANES) {
            prefetch_next(type, &ahead, KEYS * LANES);
            add_scores(type, &a->keys, q, k, d, LANES, dots);
        }
        if (d < size) add_scores(type, &a->keys, q, k, d, size - d, dots);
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

INLINE void mix_some(int type, int vectors, int lanes, const Cache *values, size_t slot, int count, int at,
                     const char **ahead, const float weights[ROWS][BLOCK], const float decay[ROWS], Running *rows) {
    vf sums[ROWS][VALUE_VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] = LOAD(vf, rows[r].sum + at + v * LANES) * decay[r];
    for (int p = 0; p < count; p++) {
        prefetch_next(type, ahead, vectors * LANES);
        UNROLL for (int v = 0; v < vectors; v++) {
            vf value = load_cache(type, values, (slot + p) * values->stride + at + v * LANES, lanes);
            UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] += value * weights[r][p];
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vectors; v++)
        STORE(rows[r].sum + at + v * LANES, sums[r][v]);
}

INLINE void mix_block(int type, const AttentionArgs *a, size_t slot, int count, const float weights[ROWS][BLOCK],
                      const float decay[ROWS], Running *rows) {
    const char *ahead = row_address(&a->keys, slot + count);
    int at = 0, size = a->value_size;
    for (; at + VALUE_VECTORS * LANES <= size; at += VALUE_VECTORS * LANES)
        mix_some(type, VALUE_VECTORS, LANES, &a->values, slot, count, at, &ahead, weights, decay, rows);
    for (; at < size; at += LANES) mix_some(type, 1, size - at, &a->values, slot, count, at, &ahead, weights, decay, rows);
}

/* Row r of a KV head is token r / group; this is its index among all [tokens][heads]. */
INLINE size_t head_index(const AttentionArgs *a, int kv_head, int row) {
    int group = a->heads / a->kv_heads;
    return (size_t)(row / group) * a->heads + kv_head * group + row % group;
}

static void start_rows(const AttentionArgs *a, int count, Running *rows) {
    for (int r = 0; r < ceil_div(count, ROWS) * ROWS; r++) {
        memset(rows[r].sum, 0, ceil_div(a->value_size, LANES) * sizeof(vf));
        rows[r].total = splat(0);
        rows[r].top = -1e30f;
    }
}

/* Adds `length` rows of the cache from `slot` on. The batch's first token stands `ahead` positions after the first. */
static void add_block(const AttentionArgs *a, int kv_head, int first_row, int count, size_t slot, int length, int ahead,
                      Running *rows) {
    int group = a->heads / a->kv_heads;
    for (int r = 0; r < count; r += ROWS) {
        const float *q[ROWS];
        int hidden[ROWS], visible[ROWS];
        float scores[ROWS][BLOCK], decay[ROWS];
        for (int i = 0; i < ROWS; i++) {
            int row = first_row + min_int(r + i, count - 1);
            q[i] = a->workspace + head_index(a, kv_head, row) * a->head_size;
            hidden[i] = ahead + row / group + 1 - a->window;
            visible[i] = min_int(length, hidden[i] + a->window);
        }
        if (visible[ROWS - 1] <= 0 || hidden[0] >= length) continue;
        if (a->keys.type == CACHE_F16 && a->head_size == 128) score_block(CACHE_F16, 128, a, q, slot, visible[ROWS - 1], scores);
        else WITH_CACHE_TYPE(a->keys.type, score_block(TYPE, a->head_size, a, q, slot, visible[ROWS - 1], scores))
        for (int i = 0; i < ROWS; i++) decay[i] = soften(&rows[r + i], scores[i], hidden[i], visible[i]);
        WITH_CACHE_TYPE(a->values.type, mix_block(TYPE, a, slot, visible[ROWS - 1], scores, decay, rows + r))
    }
}

static void attend(const AttentionArgs *a, int position, int kv_head, int first_row, int count, int from, int to,
                   Running *rows) {
    for (int start = from, length; start < to; start += length) {
        length = min_int(min_int(BLOCK, to - start), a->capacity - start % a->capacity);
        add_block(a, kv_head, first_row, count, (size_t)kv_head * a->capacity + start % a->capacity, length, position - start, rows);
    }
}

INLINE Cache cache_in(Gathered *room, const Cache *like) {
    return (Cache){room->data, like->scales ? room->scales : NULL, like->stride, like->type};
}

/* The rows are of one token. `from` and `to` count its selected positions. */
static void attend_selected(const AttentionArgs *a, int position, int kv_head, int first_row, int count, int from, int to,
                            Scratch *scratch) {
    int token = first_row / (a->heads / a->kv_heads);
    Selected selected = selected_by(a, token, position + token);
    AttentionArgs gathered = *a;
    gathered.keys = cache_in(&scratch->keys, &a->keys);
    gathered.values = cache_in(&scratch->values, &a->values);
    for (int start = from, end = min_int(to, selected.count); start < end; start += BLOCK) {
        int length = min_int(BLOCK, end - start);
        for (int i = 0; i < length; i++) {
            size_t slot = (size_t)kv_head * a->capacity + selected_position(&selected, start + i);
            copy_row(&a->keys, slot, &gathered.keys, i);
            copy_row(&a->values, slot, &gathered.values, i);
        }
        add_block(&gathered, kv_head, first_row, count, 0, length, length - 1 - token, scratch->rows);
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
    int seen = a->selection && a->tokens == 1 ? selected_by(a, 0, w->position).count : w->position + a->tokens - oldest;
    int most_splits = min_int(MAX_SPLITS, ceil_div(TOKEN_TASKS, a->kv_heads));
    int length = a->tokens > 1 ? seen : max_int(MIN_SPLIT, ceil_div(seen, most_splits * BLOCK) * BLOCK);
    int run = a->selection ? group : a->tokens * group; /* rows that read the same positions */
    int splits = ceil_div(seen, length), run_tiles = ceil_div(run, TASK_ROWS), tiles = a->tokens * group / run * run_tiles;
    float *partials = a->workspace + (size_t)a->tokens * a->heads * a->head_size;
    Scratch *scratch = w->scratch;
    Running *rows = scratch->rows;
    FOR_TASKS(task, w, a->kv_heads * tiles * splits) {
        int split = task % splits, tile = task / splits % tiles, kv_head = task / splits / tiles;
        int in_run = tile % run_tiles * TASK_ROWS, first_row = tile / run_tiles * run + in_run, count = min_int(TASK_ROWS, run - in_run);
        int start = max_int(oldest + split * length, w->position + first_row / group + 1 - a->window);
        int end = min_int(oldest + (split + 1) * length, w->position + (first_row + count - 1) / group + 1);
        start_rows(a, count, rows);
        if (a->selection) attend_selected(a, w->position, kv_head, first_row, count, start, end, scratch);
        else attend(a, w->position, kv_head, first_row, count, start, end, rows);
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
