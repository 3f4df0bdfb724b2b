/* Kernels in which a number of the output depends on one place of each input. */
#include "functions.h"
#include "pool.h"

#define TASK_FLOATS 4096

void map(Worker *w, const MapArgs *a) {
    int pieces = ceil_div(a->period, TASK_FLOATS);
    FOR_TASKS(task, w, a->count / a->period * pieces) {
        int base = task / pieces * a->period, first = task % pieces * TASK_FLOATS;
        int end = min_int(a->period, first + TASK_FLOATS);
        vf same = splat(a->spread ? a->b[task / pieces] : a->constant);
        for (int i = first; i < end; i += LANES) {
            vf x = load_floats(a->a + base + i, end - i), y = a->b && !a->spread ? load_floats(a->b + i, end - i) : same;
            store_floats(a->out + base + i, apply_map(a->function, x, y), end - i);
        }
    }
}

void splice(Worker *w, const SpliceArgs *a) {
    const Part *p = a->parts;
    int size = p[0].count + p[1].count, step = ceil_div(TASK_FLOATS, size);
    FOR_TASKS(task, w, ceil_div(a->runs, step))
        for (size_t run = task * step; run < min_int(a->runs, (task + 1) * step); run++) {
            memcpy(a->out + run * size, p[0].x + run * p[0].stride, p[0].count * sizeof(float));
            if (p[1].x) memcpy(a->out + run * size + p[0].count, p[1].x + run / a->repeats * p[1].stride, p[1].count * sizeof(float));
        }
}
