/* Runs a whole token's segments, launches and waits without returning to Python in between. After a CPU
 * segment has swept the caches, one trip through the interpreter takes about 50 µs. */
#include <stdint.h>

#include "pool.h"

/* Up to six integer or pointer arguments travel in registers, so any such function can be called so. */
typedef int (*Function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);

/* native.py reads this struct. */
typedef struct {
    void *function;
    int64_t args[6];
    const void *range; /* NVTX attributes; optional */
    int64_t start;
    int64_t end;
    int status;
} Link;

static int call(const Link *link) {
    const int64_t *a = link->args;
    return ((Function)link->function)(a[0], a[1], a[2], a[3], a[4], a[5]);
}

/* Short calls that count as one link. Returns the first status that is not 0. */
EXPORT int run_sequence(const Link *links, intptr_t count) {
    int status = 0;
    for (int n = 0; n < count && !status; n++) status = call(links + n);
    return status;
}

/* Starts at link `first`, which `resumes` if it has paused. Returns the link that failed or paused or is due
 * after a pause, and at the end `count`. */
EXPORT int run_chain(Link *links, int count, int (*push)(const void *), int (*pop)(void), int first, int resumes) {
    int64_t deadline = clock_ns() + pause_ns;
    for (Link *link = links + first; link < links + count; link++, resumes = 0) {
        if (link->range) push(link->range);
        if (!resumes) link->start = clock_ns();
        link->status = call(link);
        link->end = clock_ns();
        if (link->range) pop();
        if (link->status) return link - links;
        if (link->end >= deadline && link + 1 < links + count) {
            link[1].status = 0;
            return link + 1 - links;
        }
    }
    return count;
}
