/* The arguments of the array kernels, which serve `wb.ops` and no model. The rules of args.h hold here too,
 * except that an array's numbers are F32, F16 or BF16, as its type says. All arithmetic is float32.
 */
#pragma once

#include "args.h"

typedef enum { EACH_CAST, EACH_SCALE, EACH_RELU, EACH_SIGMOID, EACH_TANH, EACH_GELU, EACH_GELU_TANH, EACH_SILU,
               EACH_SWIGLU, EACH_MUL, EACH_ADD } EachFunction;
typedef enum { ROW_RMS_NORM, ROW_LAYER_NORM, ROW_SOFTMAX } RowFunction;

#define CHANNEL_PIECE 512 /* the fewest numbers of a plane that one warp takes in batch norm */

/* The normal distribution's mass beyond z >= 0 is exp(-z^2 / 2) * NORMAL_TAIL(1 / (1 + 0.3 z)). The polynomial is
 * a least-squares fit, within 4e-7 of the true value up to z = 14, and takes half the instructions of erf. */
#define NORMAL_TAIL(t) ((t) * (0.11962872f + (t) * (0.120759606f + (t) * (0.0998995304f + (t) * (0.128535181f + \
    (t) * (-0.0534951501f + (t) * (0.205998674f + (t) * (-0.156910941f + (t) * 0.0355842225f))))))))
/* GELU's tanh form is x * sigmoid of this. */
#define GELU_LOGIT(x) ((x) * (1.59576912f + 0.0713548163f * (x) * (x)))

typedef struct {
    const void *a;
    const void *b; /* from EACH_SWIGLU on; repeats after `period` numbers */
    void *out;
    int function;
    int in_type;
    int out_type;
    int count;
    int period;
    float factor; /* of EACH_SCALE */
} EachArgs;

typedef struct {
    const void *x;
    const float *weight; /* of the norms */
    const float *bias;   /* optional */
    void *out;
    int function;
    int in_type;
    int out_type;
    int rows;
    int size;
    float epsilon;
    int lanes; /* on a GPU, the threads that share a row */
} EachRowArgs;

/* out [batch][m][n] = factor * a [m][k] * b [k][n], or with `transposed` b [n][k]. */
typedef struct {
    const void *a;
    const void *b;
    void *out;
    int in_type;
    int out_type;
    int batch;
    int m;
    int n;
    int k;
    int a_step; /* numbers from one matrix to the next; 0 if one serves the whole batch */
    int b_step;
    int transposed;
    float factor;
} ProductArgs;

/* How a window slides over an image. Each pair is vertical, then horizontal. */
typedef struct {
    int in[2];
    int out[2];
    int size[2];
    int stride[2];
    int padding[2];
    int dilation[2];
} Window2d;

/* Images are [batch][channels][height][width]. Pooling leaves `weight`, `bias` and `filters` alone. */
typedef struct {
    const void *x;
    const void *weight; /* [filters][channels][size][size] */
    const void *bias;   /* optional */
    void *out;
    int type;
    int batch;
    int channels;
    int filters;
    Window2d window;
} ImageArgs;

/* Batch norm over x [batch][channels][plane]. Training first writes `mean` and the unbiased `variance`. */
typedef struct {
    const void *x;
    const float *weight;
    const float *bias;
    float *mean;
    float *variance;
    float *workspace; /* on a GPU, two floats for each piece of each plane */
    void *out;
    int type;
    int batch;
    int channels;
    int plane;
    int training;
    float epsilon;
} ChannelArgs;

typedef struct {
    const void *data;
    void *out;
    int format;
    int out_type;
    int rows;
    int columns;
} DequantiseArgs;

/* Keeps a GPU's stream busy, so that the host can queue what follows before any of it starts. */
typedef struct {
    int nanoseconds;
} DelayArgs;
