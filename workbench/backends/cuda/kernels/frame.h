/* What every kernel receives beside its arguments. The host reads this file too; see args.h. */
#pragma once

#define MAX_ARRIVALS 1024

/* In device memory, because a graph's arguments cannot change from one token to the next. The clock
 * stamps follow it directly. */
typedef struct {
    int position;
    int first_stamp;            /* of the current run */
    int arrivals[MAX_ARRIVALS]; /* blocks that have finished their piece of a split attention */
} Control;

typedef struct {
    void *control;
    int start_stamp; /* counted from first_stamp; -1 for none */
    int end_stamp;
    int ends_previous; /* its start is also the end of the op before, whose stamp lies just before its own */
} Frame;

typedef struct {
    int position;
    int first_stamp;
} BeginArgs;

typedef struct {
    void *host; /* pinned memory, which the GPU writes directly */
    int count;
} ExportArgs;
