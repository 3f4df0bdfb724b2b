/* Calls functions of the kernel library for another process, with which it shares memory.
 *
 * Usage: server LIBRARY FD ADDRESS BYTES. Each line read is a function's name and six integers, and is
 * answered with the function's result. "&name" is answered with the function's address instead.
 */
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef long (*Function)(long, long, long, long, long, long);

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW), *address = (void *)atol(words[3]);
    if (!library) errx(1, "%s", dlerror());
    if (mmap(address, atol(words[4]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(words[2]), 0) != address)
        errx(1, "cannot map the shared memory at %p", address);
    char name[128];
    long a[6];
    while (scanf("%127s %ld %ld %ld %ld %ld %ld", name, a, a + 1, a + 2, a + 3, a + 4, a + 5) == 7) {
        Function function = (Function)dlsym(library, name + (name[0] == '&'));
        if (!function) errx(1, "%s", dlerror());
        long result = name[0] == '&' ? (long)function : function(a[0], a[1], a[2], a[3], a[4], a[5]);
        if (strcmp(name, "instruction_set")) printf("%ld\n", result);
        else puts((const char *)result);
        fflush(stdout);
    }
}
