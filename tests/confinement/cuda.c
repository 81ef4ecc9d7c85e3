/* A stand-in for libcuda, on a node whose GPU n is /dev/nvidia(2 - n) at bus n + 1.
 * With BACKWARDS set it counts the GPUs in another order than steprun assumes, and with
 * BROKEN it does not start. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GPUS = 3, NO_DEVICE = 100, UNKNOWN = 999 };

static int shown[GPUS], count;

int cuInit(unsigned flags) {
    int openable[GPUS], total = 0;
    if (flags || getenv("BROKEN"))
        return UNKNOWN;
    for (int place = 0; place < GPUS; place++) {
        int gpu = getenv("BACKWARDS") ? GPUS - 1 - place : place;
        char file[32];
        snprintf(file, sizeof file, "/dev/nvidia%d", GPUS - 1 - gpu);
        if (access(file, R_OK | W_OK) == 0)
            openable[total++] = gpu;
    }
    char *list = strdup(getenv("CUDA_VISIBLE_DEVICES"));
    for (char *entry = strtok(list, ","); entry && atoi(entry) < total; entry = strtok(NULL, ","))
        shown[count++] = openable[atoi(entry)];
    free(list);
    return count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *result) {
    *result = count;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = shown[ordinal];
    return 0;
}

int cuDeviceGetUuid(unsigned char uuid[16], int device) {
    for (int byte = 0; byte < 16; byte++)
        uuid[byte] = 16 * device + byte;
    return 0;
}

int cuDeviceGetPCIBusId(char *address, int size, int device) {
    snprintf(address, size, "0000:%02X:00.0", device + 1);
    return 0;
}
