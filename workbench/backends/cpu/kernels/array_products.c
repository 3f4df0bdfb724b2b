/* Matmul and convolution as one tiled product, and pooling, which shares the convolution's window.
 *
 * A task is a tile of the output. Both operands are widened into the worker's scratch, DEPTH terms at a time;
 * for a convolution the right one is gathered from the image, a row per channel and window position.
 */
#include <math.h>

#include "arrays.h"

enum { HEIGHT = 96, WIDTH = 128, DEPTH = 256, ROWS_AT_ONCE = 6, SKEW = 16 /* spreads rows over the cache's sets */ };

typedef struct {
    float left[HEIGHT][DEPTH + SKEW], right[DEPTH][WIDTH + SKEW], sums[HEIGHT][WIDTH + SKEW];
} Panels;
_Static_assert(sizeof(Panels) <= SCRATCH_BYTES, "the panels live in a worker's scratch");

typedef struct {
    int matrix, row, rows, column, columns;
} OutputTile;

/* Fills p->right with terms [first, first + depth) of the tile's columns. */
typedef void FillRight(const void *args, OutputTile t, int first, int depth, Panels *p);

static void add_panels(Panels *p, OutputTile t, int depth) {
    for (int column = 0; column < t.columns; column += 2 * LANES)
        for (int row = 0; row < t.rows; row += ROWS_AT_ONCE) {
            vf sums[ROWS_AT_ONCE][2] = {0};
            for (int k = 0; k < depth; k++) {
                vf right[2] = {LOAD(vf, &p->right[k][column]), LOAD(vf, &p->right[k][column + LANES])};
                UNROLL for (int i = 0; i < 2 * ROWS_AT_ONCE; i++) sums[i / 2][i % 2] += p->left[row + i / 2][k] * right[i % 2];
            }
            UNROLL for (int i = 0; i < 2 * ROWS_AT_ONCE; i++) {
                float *total = &p->sums[row + i / 2][column + i % 2 * LANES];
                STORE(total, LOAD(vf, total) + sums[i / 2][i % 2]);
            }
        }
}

static void multiply_tiles(Worker *w, const ProductArgs a, const void *bias, FillRight *fill, const void *args) {
    Panels *p = w->scratch;
    int across = ceil_div(a.n, WIDTH), height = HEIGHT;
    while (height > 2 * ROWS_AT_ONCE && a.batch * across * ceil_div(a.m, height) < w->count) height /= 2;
    int down = ceil_div(a.m, height);
    FOR_TASKS(task, w, a.batch * across * down) {
        OutputTile t = {task / across / down, task % down * height, 0, task / down % across * WIDTH, 0};
        t.rows = min_int(height, a.m - t.row), t.columns = min_int(WIDTH, a.n - t.column);
        /* What pads a tile to whole registers is zeroed: a stale subnormal would slow the arithmetic. */
        int padded = ceil_div(t.rows, ROWS_AT_ONCE) * ROWS_AT_ONCE;
        memset(p->sums, 0, padded * sizeof p->sums[0]);
        memset(p->left + t.rows, 0, (padded - t.rows) * sizeof p->left[0]);
        if (t.columns < WIDTH) memset(p->right, 0, min_int(DEPTH, a.k) * sizeof p->right[0]);
        for (int first = 0; first < a.k; first += DEPTH) {
            int depth = min_int(DEPTH, a.k - first);
            size_t start = (size_t)t.matrix * a.a_step + (size_t)t.row * a.k + first;
            for (int r = 0; r < t.rows; r++) convert_numbers(a.in_type, a.a, start + (size_t)r * a.k, F32, p->left[r], 0, depth);
            fill(args, t, first, depth, p);
            add_panels(p, t, depth);
        }
        for (int r = 0; r < t.rows; r++) {
            float offset = bias ? load_number(a.in_type, bias, t.row + r) : 0;
            size_t start = ((size_t)t.matrix * a.m + t.row + r) * a.n + t.column;
            for (int i = 0; i < t.columns; i += LANES)
                store_numbers(a.out_type, a.out, start + i, LOAD(vf, &p->sums[r][i]) * a.factor + offset, t.columns - i);
        }
    }
}

static void fill_from_matrix(const void *args, OutputTile t, int first, int depth, Panels *p) {
    const ProductArgs a = *(const ProductArgs *)args;
    size_t start = (size_t)t.matrix * a.b_step;
    if (!a.transposed) {
        for (int k = 0; k < depth; k++)
            convert_numbers(a.in_type, a.b, start + (size_t)(first + k) * a.n + t.column, F32, p->right[k], 0, t.columns);
        return;
    }
    for (int column = 0; column < t.columns; column++) {
        float terms[DEPTH];
        convert_numbers(a.in_type, a.b, start + (size_t)(t.column + column) * a.k + first, F32, terms, 0, depth);
        for (int k = 0; k < depth; k++) p->right[k][column] = terms[k];
    }
}

EXPORT void array_product(Worker *w, const ProductArgs *a) { multiply_tiles(w, *a, NULL, fill_from_matrix, a); }

/* What window position `tap` sees of a plane, for `count` outputs from `pixel` on. Padding reads as `outside`. */
static void look_through(const ImageArgs *a, size_t plane, int tap, int pixel, int count, float outside, float *seen) {
    const Window2d s = a->window;
    int top = tap / s.size[1] * s.dilation[0] - s.padding[0], left = tap % s.size[1] * s.dilation[1] - s.padding[1];
    for (int row = pixel / s.out[1], column = pixel % s.out[1]; count > 0; row++, column = 0) {
        int run = min_int(count, s.out[1] - column), y = top + row * s.stride[0], x = left + column * s.stride[1];
        int first = 0, end = y >= 0 && y < s.in[0] ? run : 0;
        while (first < end && x + first * s.stride[1] < 0) seen[first++] = outside;
        while (end > first && x + (end - 1) * s.stride[1] >= s.in[1]) end--;
        for (int i = end; i < run; i++) seen[i] = outside;
        size_t start = (plane * s.in[0] + y) * s.in[1] + x;
        if (s.stride[1] == 1) convert_numbers(a->type, a->x, start + first, F32, seen, first, end - first);
        else for (int i = first; i < end; i++) seen[i] = load_number(a->type, a->x, start + i * s.stride[1]);
        seen += run, count -= run;
    }
}

static void fill_from_image(const void *args, OutputTile t, int first, int depth, Panels *p) {
    const ImageArgs *a = args;
    int taps = a->window.size[0] * a->window.size[1];
    for (int k = first; k < first + depth; k++)
        look_through(a, (size_t)t.matrix * a->channels + k / taps, k % taps, t.column, t.columns, 0, p->right[k - first]);
}

EXPORT void array_conv2d(Worker *w, const ImageArgs *a) {
    const Window2d *s = &a->window;
    ProductArgs product = {.a = a->weight, .out = a->out, .in_type = a->type, .out_type = a->type, .batch = a->batch,
                           .m = a->filters, .n = s->out[0] * s->out[1], .k = a->channels * s->size[0] * s->size[1], .factor = 1};
    multiply_tiles(w, product, a->bias, fill_from_image, a);
}

EXPORT void array_max_pool2d(Worker *w, const ImageArgs *a) {
    enum { PIECE = 1024 };
    int pixels = a->window.out[0] * a->window.out[1], pieces = ceil_div(pixels, PIECE);
    float *best = w->scratch, *seen = best + PIECE;
    FOR_TASKS(task, w, a->batch * a->channels * pieces) {
        int plane = task / pieces, first = task % pieces * PIECE, count = min_int(PIECE, pixels - first);
        look_through(a, plane, 0, first, count, -INFINITY, best);
        for (int tap = 1; tap < a->window.size[0] * a->window.size[1]; tap++) {
            look_through(a, plane, tap, first, count, -INFINITY, seen);
            for (int i = 0; i < count; i += LANES) {
                vf old = LOAD(vf, best + i), new = LOAD(vf, seen + i);
                STORE(best + i, choose((new > old) | (new != new), new, old));
            }
        }
        convert_numbers(F32, best, 0, a->type, a->out, (size_t)plane * pixels + first, count);
    }
}
