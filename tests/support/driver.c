/* A stand-in for both libcuda and libnvidia-ml, on a node of GPUS cards whose GPU n is
 * /dev/nvidia(GPUS - 1 - n) at bus n + 1. FAULT names what is wrong with it, if anything. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, INVALID = 2, NO_PERMISSION = 4, TOO_SMALL = 7, NO_DEVICE = 100, UNKNOWN = 999 };

static int has_fault(const char *name) { return !strcmp(FAULT, name); }

static int can_open(int gpu) {
    char file[32];
    snprintf(file, sizeof file, "/dev/nvidia%d", GPUS - 1 - gpu);
    return has_fault("opens-all") || access(file, R_OK | W_OK) == 0;
}

static void spell_uuid(char *text, int gpu) {
    text += sprintf(text, "GPU-");
    for (int byte = 0; byte < 16; byte++)
        text += sprintf(text, byte >= 4 && byte <= 10 && byte % 2 == 0 ? "-%x%x" : "%x%x", gpu, byte);
}

/* A process that computes on GPU n has the file /dev/shm/useN.PID, with its bytes in decimal. CUDA
 * writes it, or a test does. NVML makes /dev/shm/askedN, and hangs while there is /dev/shm/hang. */
typedef struct { unsigned pid; unsigned long long bytes; unsigned gi, ci; } Process;
enum { MAX_PROCESSES = 64 };

static unsigned list_processes(int gpu, Process *all) {
    char pattern[32];
    glob_t files;
    unsigned found = 0;
    snprintf(pattern, sizeof pattern, "/dev/shm/use%d.*", gpu);
    if (has_fault("idle") || glob(pattern, 0, NULL, &files)) return 0;
    for (char **name = files.gl_pathv; *name && found < MAX_PROCESSES; name++) {
        Process process = {.pid = atoi(strchr(*name, '.') + 1)};
        FILE *file = fopen(*name, "r");
        int lives = kill(process.pid, 0) == 0 || errno == EPERM;
        if (file && fscanf(file, "%llu", &process.bytes) == 1 && process.bytes && lives) all[found++] = process;
        if (file) fclose(file);
    }
    globfree(&files);
    return found;
}

static int shown[GPUS + 1], count, current;
static unsigned char contents;

static int is_named(const char *entry, int place, int gpu) {
    char uuid[48], index[16];
    spell_uuid(uuid, gpu);
    sprintf(index, "%d", place);
    return !strcmp(entry, index) || (strlen(entry) > 4 && !strncmp(entry, uuid, strlen(entry)));
}

int cuInit(unsigned flags) {
    int openable[GPUS + 1], total = 0;
    if (flags || has_fault("no-start")) return UNKNOWN;
    for (int place = 0; place < GPUS; place++) {
        int gpu = has_fault("backwards") ? GPUS - 1 - place : place;
        if (can_open(gpu)) openable[total++] = gpu;
    }
    const char *list = has_fault("ignores-list") ? NULL : getenv("CUDA_VISIBLE_DEVICES");
    for (; !list && count < total; count++) shown[count] = openable[count];
    for (char *entry = strtok(strdup(list ? list : ""), ","); entry && count < total; entry = strtok(NULL, ",")) {
        int place = 0;
        while (place < total && !is_named(entry, place, openable[place])) place++;
        if (place == total) break;
        shown[count++] = openable[place];
    }
    return count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *result) { return *result = count, SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { return *device = shown[ordinal], SUCCESS; }

int cuDeviceGetUuid_v2(unsigned char uuid[16], int device) {
    for (int byte = 0; byte < 16; byte++) uuid[byte] = 16 * device + byte;
    return SUCCESS;
}

int cuDeviceGetPCIBusId(char *address, int size, int device) {
    snprintf(address, size, "0000:%02X:00.0", device + 1);
    return SUCCESS;
}

static int use_memory(size_t bytes) {
    char name[48];
    snprintf(name, sizeof name, "/dev/shm/use%d.%d", current, getpid());
    FILE *file = fopen(name, "w");
    if (file) fprintf(file, "%zu", bytes), fclose(file);
    return SUCCESS;
}

int cuCtxCreate_v2(void **context, unsigned flags, int device) { return current = device, SUCCESS; }
int cuCtxDestroy_v2(void *context) { return use_memory(0); }
int cuMemAlloc_v2(unsigned long long *memory, size_t bytes) { return use_memory(bytes); }

int cuMemsetD8_v2(unsigned long long memory, unsigned char value, size_t bytes) {
    return contents = has_fault("bad-memory") ? 0 : value, SUCCESS;
}

int cuMemcpyDtoH_v2(void *to, unsigned long long from, size_t bytes) {
    return memset(to, contents, bytes), SUCCESS;
}

typedef struct { char legacy_id[16]; unsigned domain, bus, device, ids, subsystem; char id[32]; } PciInfo;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

/* A handle is the card's bus. */
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *total) { return *total = GPUS, SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, long *bus) {
    return *bus = gpu + 1, gpu + 1 > GPUS ? INVALID : can_open(gpu) ? SUCCESS : NO_PERMISSION;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *bus) {
    return nvmlDeviceGetHandleByIndex_v2(strtol(strchr(id, ':') + 1, NULL, 16) - 1, bus);
}

int nvmlDeviceGetPciInfo_v3(long bus, PciInfo *pci) {
    sprintf(pci->id, "00000000:%02X:00.0", pci->bus = bus);
    return SUCCESS;
}

int nvmlDeviceGetMinorNumber(long bus, unsigned *minor) {
    return *minor = GPUS - bus + has_fault("wrong-minor"), SUCCESS;
}

int nvmlDeviceGetUUID(long bus, char *uuid, unsigned size) { return spell_uuid(uuid, bus - 1), SUCCESS; }
int nvmlDeviceGetName(long bus, char *name, unsigned size) { return strcpy(name, "Tesla T4"), SUCCESS; }
int nvmlDeviceGetMigMode(long bus, unsigned *now, unsigned *pending) { return *now = *pending = 0, SUCCESS; }
int nvmlDeviceGetUtilizationRates(long bus, unsigned rates[2]) { return rates[0] = rates[1] = 50, SUCCESS; }

int nvmlDeviceGetMemoryInfo_v2(long bus, Memory *memory) {
    Process all[MAX_PROCESSES];
    memory->total = 16ull << 30;
    for (unsigned left = list_processes(bus - 1, all); left--;) memory->used += all[left].bytes;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long bus, unsigned *room, Process *list) {
    char name[32];
    Process all[MAX_PROCESSES];
    snprintf(name, sizeof name, "/dev/shm/asked%ld", bus - 1);
    close(open(name, O_CREAT | O_RDONLY, 0644));
    while (access("/dev/shm/hang", F_OK) == 0) pause();
    unsigned found = list_processes(bus - 1, all), fits = found <= *room;
    if (fits && found) memcpy(list, all, found * sizeof *all);
    return *room = found, fits ? SUCCESS : TOO_SMALL;
}
