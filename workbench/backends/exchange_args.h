/* What the CPU and a GPU share while they work at the same time: flags, and the experts that cross the link.
 * In the plain form of args.h. The GPU reads and writes pinned host memory directly. */
#pragma once

#define RUNNING 0
#define TIMED_OUT 1
#define CANCELLED 2

/* In pinned memory, and zero when a token starts. Each side writes its own cache line. */
typedef struct {
    int posted; /* rows that the GPU has written */
    int padding[31];
    int answered; /* segments that the CPU has finished */
    int state;    /* once it is not RUNNING, the GPU waits for nothing */
} Flags;

/* A row on its way. `post` sets `posted` to `number` after it; `collect` first waits for `answered` to be that. */
typedef struct {
    const float *source;
    float *target;
    Flags *flags;
    int count;
    int number;
    int patience_ms;
} CrossingArgs;

/* A matrix of each expert, end to end in pinned memory as in the file. In VRAM each block's body is stored apart. */
typedef struct {
    const void *data;
    int blocks; /* of one expert */
    int block_bytes;
    int body_start;
    int body_bytes; /* a multiple of 16 */
    int offset;     /* in the expert's home */
} Stack;

typedef struct {
    Stack stack; /* as if of one expert */
    void *target;
} FetchTensorArgs;

#define MAX_PLANES 4

/* Copies the rows from `earlier` positions before the batch to `tokens` into it, between two KV caches of one layout:
 * planes of [heads][slots] rows, one after the other, with position p in slot p % slots. */
typedef struct {
    const void *source;
    void *target;
    int row_bytes[MAX_PLANES]; /* even; 0 for a plane that the cache lacks */
    int heads;
    int slots;
    int earlier;
    int tokens;
} CacheRowsArgs;

/* Expert e of the b-th cached block has the id b * experts + e. */
typedef struct {
    void *memory;
    const Stack *stacks; /* [cached blocks][matrices], in VRAM */
    int matrices;
    int experts;
    int home_bytes;
} ExpertPool;

typedef struct {
    int id;
    int home;
} Move;

/* Uploaded with the table of homes, so that a launch need not change. The moves follow it directly. Reading it from
 * the host would be slow: reads of one address there take turns. */
typedef struct {
    int count;
    int pass_number; /* that no earlier pass had */
} MoveList;

typedef struct {
    ExpertPool pool;
    const MoveList *list;
    const int *unused; /* optional; by id, the last pass that was found not to need the expert */
    long long *made;   /* optional; gets the number of moves that were not dropped */
    int is_gentle;     /* a token runs beside it, whose rows must not queue behind these reads */
} FetchArgs;

/* Finds the experts of one block that no token has chosen. */
typedef struct {
    const float *ids; /* as in Routing */
    const MoveList *list;
    int *unused; /* the block's own */
    int tokens;
    int stride;
    int used;
    int experts;
} UnusedArgs;

/* Divides the misses of one block. Of a token's m misses the last link_counts[m] cross the link, to the homes from
 * `slots` on, and the CPU computes the others. */
typedef struct {
    const float *ids;
    int *homes;             /* the block's own; an expert is cached if its home is below `slots`, and not negative */
    const int *link_counts; /* optional on the CPU */
    int slots;
    int used;
} Misses;

#define IS_MISS(m, expert) ((unsigned)(m)->homes[expert] >= (unsigned)(m)->slots)

typedef struct {
    ExpertPool pool;
    Misses misses;
    int block;
} FetchMissesArgs;

/* A pass's counts for one block. The first includes the third. A last row has all admissions and their bytes. */
typedef enum { TALLY_ON_GPU, TALLY_ON_CPU, TALLY_OVER_LINK, TALLY_ADMITTED, TALLY_STAGED, TALLIES } Tally;

/* On the CPU: finds the experts that are left to it. */
typedef struct {
    Misses misses;
    int *own_homes; /* see Routing */
    /* [used], of the last token. A GPU that has given up waiting may overwrite its row, so the CPU works on these. */
    float *own_ids;
    int *chosen;        /* the same, as ids in the pool */
    long long *tallies; /* the block's row */
    int first_id;
    int experts;
    int tokens;
    int stride;
} ClaimArgs;

#define MAX_GUESSED_MATRICES 4

/* On the CPU, while the GPU attends: reads the experts that the next block will probably miss into the caches. */
typedef struct {
    const float *logits; /* of the block's router, for the input of the router before it */
    const float *bias;   /* optional; as in RouteArgs */
    const int *homes;
    const Flags *flags;
    const void *matrices[MAX_GUESSED_MATRICES];
    int expert_bytes[MAX_GUESSED_MATRICES];
    int experts;
    int likely; /* how many of the best guesses are considered */
    int most;   /* how many of those are read */
    int number; /* the post at which the reading stops */
} PrefetchArgs;

/* The state of routing/steady.py's policy. The expert in place i of `held` has the home i. */
typedef struct {
    double *counts; /* by id */
    int *held;      /* [slots] */
    void *sorted;   /* room for a Ranked for each slot and id */
    int slots;
    int filled;
    int tokens;
    int half_life; /* 0 where another policy decides, in Python */
    int rescaled_after;
    float margin; /* in uses */
} Steady;

/* Which expert has which home, as the host keeps it between passes. */
typedef struct {
    int *table;  /* by id, the home of each expert that has arrived, or -1 */
    Move *moves; /* [arriving] */
    int *sent_table;
    MoveList *sent_moves;
    const int *chosen; /* [blocks][used] */
    const long long *expert_bytes;
    long long *tallies; /* [blocks + 1][TALLIES] */
    long long *totals;  /* [TALLIES], over all tokens and blocks */
    Steady steady;
    int arriving;
    int blocks;
    int experts;
    int used;
} Tenancy;
