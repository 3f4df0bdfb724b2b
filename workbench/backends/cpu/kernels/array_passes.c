/* The array kernels that are bound by memory: elementwise functions, norms, softmax and dequantisation. */
#include <math.h>

#include "arrays.h"

INLINE vf logistic(vf x) { return 1.0f / (1.0f + vexp(-x)); }
INLINE vf magnitude(vf x) { return (vf)((vi)x & 0x7FFFFFFF); }

INLINE vf apply_function(int function, vf x, vf y, float factor) {
    switch ((EachFunction)function) {
    case EACH_CAST: return x;
    case EACH_SCALE: return x * factor;
    case EACH_RELU: return choose(x < 0.0f, splat(0), x);
    case EACH_SIGMOID: return logistic(x);
    case EACH_TANH: { /* near zero the closed form cancels, so its series stands in */
        vf s = x * x, series = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
        return choose(magnitude(x) < 0.25f, series, 2.0f * logistic(2.0f * x) - 1.0f);
    }
    case EACH_GELU: {
        vf t = 1.0f / (1.0f + 0.3f * magnitude(x)), tail = vexp(-0.5f * x * x) * NORMAL_TAIL(t);
        return x * choose(x > 0.0f, 1.0f - tail, tail);
    }
    case EACH_GELU_TANH: return x * logistic(GELU_LOGIT(x));
    case EACH_SILU: return silu(x);
    case EACH_SWIGLU: return silu(x) * y;
    case EACH_MUL: return x * y;
    case EACH_ADD: return x + y;
    }
    return x;
}

/* A task is a piece of one period of `b`, or several whole periods if they are short. */
EXPORT void array_each(Worker *w, const EachArgs *args) {
    const EachArgs a = *args;
    int pieces = ceil_div(a.period, TASK_NUMBERS), periods = a.count / a.period;
    int together = max_int(TASK_NUMBERS / a.period, 1);
    FOR_TASKS(task, w, ceil_div(periods, together) * pieces) {
        int first = task % pieces * TASK_NUMBERS, end = first + min_int(TASK_NUMBERS, a.period - first);
        for (int n = task / pieces * together; n < min_int(periods, (task / pieces + 1) * together); n++)
            for (int i = first, base = n * a.period; i < end; i += LANES) {
                prefetch_numbers(a.in_type, a.a, base + i);
                vf x = load_dense(a.in_type, a.a, base + i, end - i), y = a.b ? load_dense(a.in_type, a.b, i, end - i) : x;
                store_numbers(a.out_type, a.out, base + i, apply_function(a.function, x, y, a.factor), end - i);
            }
    }
}

/* The sum of x - centre, or of its squares. Pieces are added in double, so that long runs lose nothing. */
static double sum_around(int type, const void *x, size_t start, int size, float centre, int squared) {
    double total = 0;
    for (int first = 0; first < size; first += TASK_NUMBERS) {
        vf sum = {0};
        for (int i = first; i < min_int(size, first + TASK_NUMBERS); i += LANES) {
            prefetch_numbers(type, x, start + i);
            vf d = first_lanes(load_dense(type, x, start + i, size - i) - centre, size - i, 0);
            sum += squared ? d * d : d;
        }
        total += vsum(sum);
    }
    return total;
}

static void normalise_row(const EachRowArgs a, size_t start) {
    float mean = a.function == ROW_LAYER_NORM ? sum_around(a.in_type, a.x, start, a.size, 0, 0) / a.size : 0;
    float factor = 1 / sqrt(sum_around(a.in_type, a.x, start, a.size, mean, 1) / a.size + a.epsilon);
    for (int i = 0, left = a.size; left > 0; i += LANES, left -= LANES) {
        vf y = (load_dense(a.in_type, a.x, start + i, left) - mean) * factor * load_floats(a.weight + i, left);
        store_numbers(a.out_type, a.out, start + i, a.bias ? y + load_floats(a.bias + i, left) : y, left);
    }
}

/* The powers wait in the worker's scratch for their sum, unless the row is too long for that. */
static void soften_row(const EachRowArgs a, size_t start, vf *powers) {
    int kept = a.size <= SCRATCH_BYTES / (int)sizeof(float);
    vf tops = splat(-INFINITY), sum = {0};
    double total = 0;
    for (int i = 0, left = a.size; left > 0; i += LANES, left -= LANES) {
        prefetch_numbers(a.in_type, a.x, start + i);
        tops = vmax(tops, first_lanes(load_dense(a.in_type, a.x, start + i, left), left, -INFINITY));
    }
    float top = largest(tops);
    for (int i = 0, left = a.size; left > 0; i += LANES, left -= LANES) {
        vf power = first_lanes(vexp(load_dense(a.in_type, a.x, start + i, left) - top), left, 0);
        if (kept) powers[i / LANES] = power;
        sum += power;
        if (i % 1024 == 1024 - LANES) total += vsum(sum), sum = splat(0); /* or small powers would be lost in it */
    }
    float factor = 1 / (total + vsum(sum));
    for (int i = 0, left = a.size; left > 0; i += LANES, left -= LANES) {
        vf power = kept ? powers[i / LANES] : vexp(load_dense(a.in_type, a.x, start + i, left) - top);
        store_numbers(a.out_type, a.out, start + i, power * factor, left);
    }
}

EXPORT void array_each_row(Worker *w, const EachRowArgs *a) {
    int step = ceil_div(TASK_NUMBERS, a->size);
    FOR_TASKS(task, w, ceil_div(a->rows, step))
        for (int row = task * step; row < min_int(a->rows, (task + 1) * step); row++) {
            if (a->function == ROW_SOFTMAX) soften_row(*a, (size_t)row * a->size, w->scratch);
            else normalise_row(*a, (size_t)row * a->size);
        }
}

static double sum_channel(const ChannelArgs *a, int channel, float centre, int squared) {
    double total = 0;
    for (int image = 0; image < a->batch; image++)
        total += sum_around(a->type, a->x, ((size_t)image * a->channels + channel) * a->plane, a->plane, centre, squared);
    return total;
}

EXPORT void array_batch_norm(Worker *w, const ChannelArgs *args) {
    const ChannelArgs a = *args;
    double count = (double)a.batch * a.plane;
    if (a.training) {
        FOR_TASKS(channel, w, a.channels) {
            a.mean[channel] = sum_channel(&a, channel, 0, 0) / count;
            a.variance[channel] = sum_channel(&a, channel, a.mean[channel], 1) / (count - 1);
        }
        barrier(w);
    }
    FOR_TASKS(plane, w, a.batch * a.channels) {
        int channel = plane % a.channels;
        float variance = a.variance[channel] * (a.training ? (count - 1) / count : 1);
        float mean = a.mean[channel], factor = a.weight[channel] / sqrtf(variance + a.epsilon), bias = a.bias[channel];
        size_t at = (size_t)plane * a.plane;
        for (int left = a.plane; left > 0; at += LANES, left -= LANES) {
            prefetch_numbers(a.type, a.x, at);
            store_numbers(a.type, a.out, at, (load_dense(a.type, a.x, at, left) - mean) * factor + bias, left);
        }
    }
}

/* Blocks lie end to end, so gather may see the tensor as rows of any length that divides it into whole blocks. */
EXPORT void array_dequantise(Worker *w, const DequantiseArgs *a) {
    int count = a->rows * a->columns, length = min_int(count & -count, TASK_NUMBERS);
    FOR_TASKS(piece, w, count / length) {
        float *floats = a->out_type == F32 ? (float *)a->out + (size_t)piece * length : w->scratch;
        GatherArgs one = {.table = a->data, .ids = &piece, .out = floats, .format = a->format,
                          .rows = count / length, .columns = length, .tokens = 1};
        gather(&(Worker){.count = 1}, &one);
        if (a->out_type != F32) convert_numbers(F32, floats, 0, a->out_type, a->out, (size_t)piece * length, length);
    }
}
