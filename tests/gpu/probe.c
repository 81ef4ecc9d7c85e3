/* usage: probe [SECONDS | hold | run COMMAND]
 *
 * Prints the UUIDs of the GPUs that CUDA shows it, in CUDA's order, or "none". On each it first
 * makes a context, fills memory and reads it back. With SECONDS it keeps filling 1 GiB for that long.
 *
 * With "hold" it takes 2 GiB of its first GPU, prints "ready", and ends when its input does. With
 * "run" it takes the same, and ends as the shell command does. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>

enum { NO_DEVICE = 100, PATTERN = 0xa5 };
typedef unsigned long long Address;

static void *cuda;

static void fail(const char *what, const char *why) {
    fprintf(stderr, "probe: %s: %s\n", what, why);
    exit(1);
}

static void *symbol(const char *name) {
    void *found = dlsym(cuda, name);
    if (!found) fail(name, dlerror());
    return found;
}

static void check(const char *name, int status) {
    char why[32];
    snprintf(why, sizeof why, "error %d", status);
    if (status) fail(name, why);
}

#define CALL(name, types, ...) check(#name, ((int(*) types)symbol(#name))(__VA_ARGS__))

static void use(int device, int seconds) {
    void *context;
    Address memory;
    size_t bytes = seconds ? 1 << 30 : 1 << 20;
    CALL(cuCtxCreate_v2, (void **, unsigned, int), &context, 0, device);
    CALL(cuMemAlloc_v2, (Address *, size_t), &memory, bytes);
    time_t end = time(NULL) + seconds;
    do {
        unsigned char last = 0;
        CALL(cuMemsetD8_v2, (Address, unsigned char, size_t), memory, PATTERN, bytes);
        CALL(cuMemcpyDtoH_v2, (void *, Address, size_t), &last, memory + bytes - 1, 1);
        if (last != PATTERN) fail("GPU memory", "it does not hold what was written");
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    } while (time(NULL) < end);
    CALL(cuCtxDestroy_v2, (void *), context);
}

static int hold(const char *command) {
    int device;
    void *context;
    Address memory;
    CALL(cuDeviceGet, (int *, int), &device, 0);
    CALL(cuCtxCreate_v2, (void **, unsigned, int), &context, 0, device);
    CALL(cuMemAlloc_v2, (Address *, size_t), &memory, (size_t)2 << 30);
    if (command) {
        int status = system(command);
        return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    }
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) continue;
    return 0;
}

int main(int argc, char **argv) {
    int count = 0;
    if (!(cuda = dlopen("libcuda.so.1", RTLD_NOW))) fail("CUDA", dlerror());
    int status = ((int (*)(unsigned))symbol("cuInit"))(0);
    if (status != NO_DEVICE) {
        check("cuInit", status);
        CALL(cuDeviceGetCount, (int *), &count);
    }
    if (argc > 1 && (!strcmp(argv[1], "hold") || !strcmp(argv[1], "run"))) return hold(argv[2]);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        int device;
        unsigned char uuid[16];
        CALL(cuDeviceGet, (int *, int), &device, ordinal);
        CALL(cuDeviceGetUuid_v2, (unsigned char *, int), uuid, device);
        use(device, argc > 1 ? atoi(argv[1]) : 0);
        printf(ordinal ? ",GPU-" : "GPU-");
        for (int byte = 0; byte < 16; byte++)
            printf(byte >= 4 && byte <= 10 && byte % 2 == 0 ? "-%02x" : "%02x", uuid[byte]);
    }
    puts(count ? "" : "none");
}
