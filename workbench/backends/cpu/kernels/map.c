/* The elementwise functions of the decode pipeline. */
#include "pool.h"
#include "simd.h"

#define TASK_FLOATS 4096

void map(Worker *w, const MapArgs *a) {
    int pieces = ceil_div(a->period, TASK_FLOATS);
    FOR_TASKS(task, w, a->count / a->period * pieces) {
        int base = task / pieces * a->period, first = task % pieces * TASK_FLOATS;
        int end = min_int(a->period, first + TASK_FLOATS);
        for (int i = first; i < end; i += LANES) {
            vf x = load_floats(a->a + base + i, end - i), y = a->b ? load_floats(a->b + i, end - i) : x;
            switch ((MapFunction)a->function) {
            case MAP_COPY: break;
            case MAP_SILU: x = silu(x); break;
            case MAP_SWIGLU: x = silu(x) * y; break;
            case MAP_MUL: x *= y; break;
            case MAP_ADD: x += y; break;
            }
            store_floats(a->out + base + i, x, end - i);
        }
    }
}
