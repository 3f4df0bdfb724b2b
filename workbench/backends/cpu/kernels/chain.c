/* Runs a whole token's segments, launches and waits without returning to Python in between. After a CPU
 * segment has swept the caches, one trip through the interpreter takes about 50 µs. */
#include <stdint.h>

#include "pool.h"

/* Up to six integer or pointer arguments travel in registers, so any such function can be called so. */
typedef int (*Function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);

typedef struct {
    Function function;
    intptr_t args[6];
    const void *range; /* NVTX attributes; optional */
    int64_t start, end;
    int status;
} Link;

/* Returns the index of the link that failed, or -1. */
EXPORT int run_chain(Link *links, int count, int (*push)(const void *), int (*pop)(void)) {
    for (Link *link = links; link < links + count; link++) {
        const intptr_t *a = link->args;
        if (link->range) push(link->range);
        link->start = clock_ns();
        link->status = link->function(a[0], a[1], a[2], a[3], a[4], a[5]);
        link->end = clock_ns();
        if (link->range) pop();
        if (link->status) return link - links;
    }
    return -1;
}
