/* The arguments of every kernel. Both back ends include this file, and args.py reads it, so keep to
 * its plain form: enums, and structs with one field a line.
 *
 * Activations are float32 [tokens][width] without padding. An optional pointer is null when absent.
 * No output overlaps an input. Kernels check no bounds; their callers do.
 */
#pragma once

#include "op_limits.h"

#ifdef __CUDACC_RTC__
typedef long long int64_t;
#else
#include <stdint.h>
#endif

typedef enum { MAP_COPY, MAP_SILU, MAP_SWIGLU, MAP_MUL, MAP_ADD, MAP_GEGLU, MAP_CLAMPEDSWIGLU, MAP_SIGMOIDGATE,
               MAP_SOFTCAP, MAP_SQUAREDRELU, MAP_SCALEDSILU } MapFunction;
typedef enum { CACHE_F16, CACHE_BF16, CACHE_Q8_0, CACHE_Q4_0 } CacheType;

/* Every kernel: its name, its function in both back ends, and its arguments. From this follow the numbers KERNEL_NAME,
 * the CPU pool's declarations and dispatch, and the entry points on a GPU. */
#define KERNELS(X)                                        \
    X(GATHER, gather, GatherArgs)                         \
    X(LINEAR, linear, LinearArgs)                         \
    X(NORM, rms_norm, RowArgs)                            \
    X(ROPE, rope, RopeArgs)                               \
    X(MAP, map, MapArgs)                                  \
    X(ATTENTION, attention, AttentionArgs)                \
    X(READ, read_memory, ReadArgs)                        \
    X(ROUTE, route, RouteArgs)                            \
    X(COMBINE, combine, CombineArgs)                      \
    X(OTHER, run_other, OtherArgs)                        \
    X(SPLICE, splice, SpliceArgs)                         \
    X(CONVOLUTION, convolution, ConvolutionArgs)          \
    X(DELTA_RULE, delta_rule, DeltaRuleArgs)              \
    X(SELECTIVE_SCAN, selective_scan, SelectiveScanArgs)  \
    X(MIX_STREAMS, mix_streams, MixStreamsArgs)           \
    X(TO_STREAMS, to_streams, ToStreamsArgs)              \
    X(NGRAMS, ngrams, NgramArgs)                          \
    X(INDEXER, indexer, IndexerArgs)

typedef struct {
    const void *table;
    const int *ids;
    float *out;
    int format;
    int rows;
    int columns;
    int tokens;
} GatherArgs;

/* The op NgramEmbed has the formula. `rows.ids` lies in the workspace, and is written first. */
typedef struct {
    GatherArgs rows;
    const int *ids;
    float *state; /* [length - 1]; not read at position 0 */
    int64_t multipliers[MAX_NGRAM];
    int offsets[MAX_NGRAM_HEADS];
    int sizes[MAX_NGRAM_HEADS];
    int tokens;
    int length; /* of the longest n-gram */
    int heads;
    int boundary;
} NgramArgs;

typedef struct {
    const void *data;
    const float *bias; /* optional; each expert has its own */
    float *out;
    int format;
    int rows;   /* of one expert, where there are experts */
    int blocks; /* of a GPU's grid that work on it; the launch sets them */
} Matrix;

/* The slots order[first] to order[first + count - 1], which all chose `expert`. */
typedef struct {
    int expert;
    int first;
    int count;
} SlotGroup;

/* For matrices that are stacks of experts. A slot is one of a token's `used` choices. */
typedef struct {
    const float *ids;  /* optional; each token's expert numbers, `stride` floats after the last token's */
    SlotGroup *groups; /* in the workspace; the first entry's count says how many follow */
    int *order;        /* in the workspace */
    int stride;
    int used;
    int experts; /* 1 where there are none */
    /* Optional: where each expert is in the matrices. One whose home is negative is left to another device, and
     * its slots are not written. Biases always go by the expert's number. */
    const int *homes;
    int home_bytes; /* unless 0, each expert is a tensor of its own, and homes lie so far apart */
} Routing;

#define CHOICE_OF(r, slot) ((r)->ids + (long long)((slot) / (r)->used) * (r)->stride + (slot) % (r)->used)
#define EXPERT_OF(r, slot) ((int)*CHOICE_OF(r, slot))

/* out = matrix * norm(x) + bias for each matrix; all are dense or all quantised. Unless `gated` is 0, the one
 * output is that MapFunction of the first and the second. `residual` is added to the one output. */
typedef struct {
    const float *x;
    const float *norm;     /* optional */
    const float *residual; /* optional */
    void *workspace;       /* x in the form that the kernel multiplies */
    Matrix matrices[MAX_PROJECTIONS];
    Routing routing;
    int count;
    int columns;
    int x_stride;
    int tokens; /* rows of x */
    int slots;  /* rows of each output: slot s multiplies row s / (slots / tokens) */
    int gated;
    float epsilon;
    int merged; /* 1 if gate and up are one tensor, in which each expert has the gate's rows and then up's */
} LinearArgs;

/* Where an expert's `rows` start in its matrix and in its bias. */
#define FIRST_ROW(a, rows, expert, is_up) (((a)->merged ? 2 * (expert) + (is_up) : (expert)) * (rows))

/* Writes rows of `stride`: norm(x), then the `used` best experts, then their weights. Counts each choice.
 * The op Route says what the settings mean. */
typedef struct {
    const float *x;
    const float *logits;
    float *out;
    int *counts;
    int tokens;
    int width;
    int stride;
    int experts;
    int used;
    const float *bias;          /* optional */
    const float *expert_scales; /* optional */
    int sigmoid;
    int normalised;
    int groups;
    int groups_used;
    float scale;
    const int *forced; /* optional; [tokens][forced_count] experts that win whatever their scores are */
    int forced_count;
    const float *norm; /* optional */
    float epsilon;
} RouteArgs;

typedef struct {
    const float *slots;
    const float *weights;  /* each token's are `stride` floats after the last token's */
    const float *residual; /* optional */
    float *out;
    int tokens;
    int width;
    int stride;
    int used;
    const float *ids; /* with `homes`; laid out as the weights are */
    const int *homes; /* optional; see Routing */
} CombineArgs;

/* out = (norm(x) * gate + residual) * factor, where `gate` goes through SiLU, or else the `sigmoid`. */
typedef struct {
    const float *x;
    const float *weight;
    float *out;
    int rows;
    int size;
    float epsilon;
    int groups; /* rows after which the weights repeat */
    float factor;
    const float *gate;     /* optional */
    const float *residual; /* optional */
    int sigmoid;
} RowArgs;

/* What happens to one head on its way into attention: RMS norm, then RoPE. */
typedef struct {
    const float *norm;        /* optional */
    const float *frequencies; /* radians per position, one for each pair */
    int pairs;                /* 0 for no RoPE */
    int adjacent;             /* pairs are (2i, 2i + 1), or else (i, i + pairs) */
    int first;                /* the element from which they are counted */
    float magnitude;
    float epsilon;
    float temperature; /* unless 0, the head is multiplied by 1 + temperature * log(1 + position / temperature_length) */
    int temperature_length;
} HeadArgs;

typedef struct {
    const float *x;
    float *out;
    HeadArgs head;
    int tokens;
    int heads;
    int head_size;
} RopeArgs;

typedef struct {
    const float *a;
    const float *b; /* optional; repeats after `period` numbers, or with `spread` has one for each period */
    float *out;
    int function;
    int count;
    int period;
    int spread;
    float constant; /* in place of an absent b */
} MapArgs;

/* `count` numbers of each run; runs lie `stride` apart. */
typedef struct {
    const float *x;
    int count;
    int stride;
} Part;

typedef struct {
    Part parts[2];
    float *out;
    int runs;
    int repeats; /* runs of the output that each run of the second part serves */
} SpliceArgs;

typedef struct {
    const float *x;
    const float *weights; /* [channels][taps] */
    const float *bias;    /* optional */
    float *state;         /* [position % dilation][taps - 1][channels], oldest first; not read at position 0 */
    float *out;
    int tokens;
    int channels;
    int x_stride;
    int taps;
    int dilation;
} ConvolutionArgs;

/* The op DeltaRule has the formula. */
typedef struct {
    const float *mixed;
    const float *alpha;
    const float *beta;
    const float *rates;
    const float *offsets;
    float *state; /* [value_heads][value][key]; not read at position 0 */
    float *out;
    int tokens;
    int key_heads;
    int value_heads;
    int size;
    int tiled;
    float epsilon;
} DeltaRuleArgs;

#define KEY_HEAD_OF(a, head) ((a)->tiled ? (head) % (a)->key_heads : (head) / ((a)->value_heads / (a)->key_heads))

/* The op SelectiveScan has the formula. */
typedef struct {
    const float *mixed;
    const float *gates; /* each token's, like its steps, are `stride` floats after the last token's */
    const float *steps;
    const float *rates;
    const float *offsets;
    const float *skips;
    float *state; /* [width][size]; not read at position 0 */
    float *out;
    int tokens;
    int stride;
    int width;
    int heads;
    int groups;
    int size;
} SelectiveScanArgs;

/* x and gates are [tokens][streams][width], and out is [tokens][width]. */
typedef struct {
    const float *x;
    const float *gates;
    float *out;
    int tokens;
    int streams;
    int width;
} MixStreamsArgs;

/* out[token][stream] = residual + x[token] * factor. The factor comes from `weights` as in the op AddToStreams, or from
 * `keys` and `queries` as in GateStreams, or else is 1. */
typedef struct {
    const float *x;
    const float *residual; /* optional */
    const float *weights;  /* optional; each token's are `stride` floats after the last token's */
    const float *keys;     /* optional */
    const float *queries;
    float *out;
    int tokens;
    int streams;
    int width;
    int stride;
} ToStreamsArgs;

/* Keys or values [kv_heads][capacity][stride]. The quantised types have a float16 scale per 32 numbers: q8_0 for int8,
 * and q4_0 for 16 bytes, of which byte i holds numbers i and i + 16, each plus 8, in its low and its high half.
 * Position p is row p % capacity. A cache that wraps around has a capacity that is a multiple of 16. */
typedef struct {
    void *data;
    unsigned short *scales; /* optional */
    int stride;             /* above the size where values are the starts of the keys */
    int type;
} Cache;

/* Queries stand at positions [position, position + tokens). The `new_tokens` rows of k and v are
 * stored first, so that they end where the queries end. */
typedef struct {
    const float *q;
    const float *k; /* optional where no token is new */
    const float *v; /* optional */
    float *out;
    const float *sinks; /* optional */
    Cache keys;
    Cache values;
    float *workspace; /* prepared queries, then [heads][MAX_SPLITS][value_size + 2] partial results */
    HeadArgs q_head;
    HeadArgs k_head;
    int tokens;
    int new_tokens;
    int heads;
    int kv_heads;
    int head_size;
    int value_size;
    int capacity;
    int window; /* positions that a query sees, its own included */
    float scale;
    const float *selection; /* optional; [tokens][chosen] pools that are read beside the incomplete one */
    int chosen;
    int pool; /* positions in each */
} AttentionArgs;

/* The op Indexer has the formula. */
typedef struct {
    const float *q;
    const float *k;
    float *out; /* [tokens][chosen] */
    Cache keys;
    Cache pooled;
    float *queries; /* in the workspace: q, prepared */
    float *scores;  /* in the workspace: [tokens][most_pools] */
    HeadArgs q_head;
    HeadArgs k_head;
    int tokens;
    int heads;
    int size;
    int pool; /* 0 if the keys are only stored */
    int chosen;
    int most_pools;
} IndexerArgs;

/* On the CPU, a kernel that no model uses: every worker calls `function(worker, args)`. */
typedef struct {
    const void *function;
    const void *args;
} OtherArgs;

/* Reads memory and nothing else, to measure bandwidth. */
typedef struct {
    const void *data;
    int *sink; /* one int, perhaps written, so that the reads are not optimised away */
    int kibibytes;
} ReadArgs;
