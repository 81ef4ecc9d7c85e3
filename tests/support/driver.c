/* A stand-in for both libcuda and libnvidia-ml, on a node of GPUS cards whose GPU n is
 * /dev/nvidia(GPUS - 1 - n) at bus n + 1. FAULT names a mistake for the tests in tests/gpu to catch.
 *
 * Files in /dev/shm change how it behaves while it runs, as real drivers have been seen to:
 *   useN.PID     the process uses GPU n: its bytes in decimal, and then C (the default), G, C+G or
 *                unlisted. CUDA writes the file, or a test does.
 *   lostN, failedN, resetN, stuckN, exclusiveN, prohibitedN, unifiedN, smallN
 *                the state of GPU n. Each is described where it is used.
 *   mismatch, gvisor, persistent, hang
 *                the state of the whole driver
 *   slow         how many seconds NVML takes to start
 * NVML adds its process id to /dev/shm/starts when it starts, and makes /dev/shm/askedN when it lists
 * the processes on GPU n. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7,
       GPU_IS_LOST = 15, VERSION_MISMATCH = 18, NO_DEVICE = 100, UNKNOWN = 999 };

static int has_fault(const char *name) { return !strcmp(FAULT, name); }

static int driver_is(const char *state) {
    char file[48];
    snprintf(file, sizeof file, "/dev/shm/%s", state);
    return access(file, F_OK) == 0;
}

static int gpu_is(const char *state, int gpu) {
    char name[32];
    snprintf(name, sizeof name, "%s%d", state, gpu);
    return driver_is(name);
}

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

typedef struct { unsigned pid; unsigned long long bytes; unsigned gi, ci; } Process;
enum { MAX_PROCESSES = 64, ALL = 0, COMPUTE = 'C', GRAPHICS = 'G' };

/* nvml.h has one list for processes with a compute context and one for those with a graphics context.
 * A process with both is in both, which nvidia-smi shows as "C+G". One that is outside the caller's PID
 * namespace is in neither, while its memory still counts as used: see _gpuConvertPid in the open kernel
 * modules, and issue 1013 of NVIDIA/nvidia-container-toolkit. */
static unsigned list_processes(int gpu, int list, Process *all) {
    char pattern[32];
    glob_t files;
    unsigned found = 0;
    snprintf(pattern, sizeof pattern, "/dev/shm/use%d.*", gpu);
    if (has_fault("idle") || glob(pattern, 0, NULL, &files)) return 0;
    for (char **name = files.gl_pathv; *name && found < MAX_PROCESSES; name++) {
        Process process = {.pid = atoi(strchr(*name, '.') + 1)};
        char kind[16] = "C";
        FILE *file = fopen(*name, "r");
        if (!file) continue;
        int fields = fscanf(file, "%llu %15s", &process.bytes, kind);
        fclose(file);
        int lives = kill(process.pid, 0) == 0 || errno == EPERM;
        /* The driver takes all of a gVisor sandbox for one process, the first of its PID namespace. */
        if (driver_is("gvisor")) process.pid = 1;
        if (fields > 0 && process.bytes && lives && (list == ALL || strchr(kind, list))) all[found++] = process;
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
        /* That CUDA leaves out a failed card as NVML does is assumed. */
        if (can_open(gpu) && !gpu_is("failed", gpu)) openable[total++] = gpu;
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

/* nvml.h gives NVML_ERROR_LIB_RM_VERSION_MISMATCH for a library that is not of the kernel module's
 * version. It also says that NVML initialises each GPU that it touches, which is what makes a start slow
 * where persistence mode is off. */
int nvmlInit_v2(void) {
    unsigned seconds;
    FILE *starts = fopen("/dev/shm/starts", "a"), *slow = fopen("/dev/shm/slow", "r");
    if (starts) fprintf(starts, "%d\n", getpid()), fclose(starts);
    if (slow && fscanf(slow, "%u", &seconds) == 1) sleep(seconds);
    if (slow) fclose(slow);
    return driver_is("mismatch") ? VERSION_MISMATCH : SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }

/* A card whose start has failed ("RmInitAdapter failed") is not counted, and its address is "Not Found":
 * see issues 789 and 246 of NVIDIA/open-gpu-kernel-modules. procfs still lists it, with its model and a
 * UUID of question marks. */
int nvmlDeviceGetCount_v2(unsigned *total) {
    *total = 0;
    for (int gpu = 0; gpu < GPUS; gpu++) *total += !gpu_is("failed", gpu);
    return SUCCESS;
}

/* A handle is the card's bus. By nvml.h, a card that has fallen off the bus gives GPU_IS_LOST in place
 * of a handle, and to the calls on a handle from before. A stuck card blocks its caller. */
static int get_handle(unsigned gpu, long *bus) {
    if (gpu >= GPUS) return INVALID;
    while (gpu_is("stuck", gpu)) usleep(20000);
    if (gpu_is("failed", gpu)) return NOT_FOUND;
    if (gpu_is("lost", gpu)) return GPU_IS_LOST;
    return *bus = gpu + 1, can_open(gpu) ? SUCCESS : NO_PERMISSION;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *bus) {
    for (int gpu = 0; gpu < GPUS; gpu++)
        if (!gpu_is("failed", gpu) && index-- == 0) return get_handle(gpu, bus);
    return INVALID;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *bus) {
    return get_handle(strtol(strchr(id, ':') + 1, NULL, 16) - 1, bus);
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

int nvmlDeviceGetPersistenceMode(long bus, unsigned *mode) { return *mode = driver_is("persistent"), SUCCESS; }

/* The values of nvmlComputeMode_t in nvml.h. */
int nvmlDeviceGetComputeMode(long bus, unsigned *mode) {
    return *mode = gpu_is("prohibited", bus - 1) ? 2 : gpu_is("exclusive", bus - 1) ? 3 : 0, SUCCESS;
}

typedef struct { unsigned id, scope; long long time, latency; unsigned type, result; unsigned long long value; } Field;

/* In nvml.h, field 230 is the recovery action that a card needs, and 1 is a reset. */
int nvmlDeviceGetFieldValues(long bus, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->type = 1;
        field->result = field->id == 230 ? SUCCESS : NOT_SUPPORTED;
        field->value = gpu_is("reset", bus - 1);
    }
    return SUCCESS;
}

/* DGX Spark's GB10 has no memory of its own, and answers NOT_SUPPORTED: see issue 1073 of
 * kubernetes-sigs/dra-driver-nvidia-gpu. It still lists each process's memory. */
int nvmlDeviceGetMemoryInfo_v2(long bus, Memory *memory) {
    Process all[MAX_PROCESSES];
    if (gpu_is("lost", bus - 1)) return GPU_IS_LOST;
    if (gpu_is("unified", bus - 1)) return NOT_SUPPORTED;
    /* A small card is a workstation's for its display, such as a T400. */
    memory->total = (gpu_is("small", bus - 1) ? 2ull : 16ull) << 30;
    for (unsigned left = list_processes(bus - 1, ALL, all); left--;) memory->used += all[left].bytes;
    return SUCCESS;
}

/* By nvml.h, too little room gives INSUFFICIENT_SIZE and the count that is needed. */
static int running_processes(int gpu, int list, unsigned *room, Process *entries) {
    char name[32];
    Process all[MAX_PROCESSES];
    snprintf(name, sizeof name, "/dev/shm/asked%d", gpu);
    close(open(name, O_CREAT | O_RDONLY, 0644));
    while (driver_is("hang")) pause();
    if (gpu_is("lost", gpu)) return GPU_IS_LOST;
    unsigned found = list_processes(gpu, list, all), fits = found <= *room;
    if (fits && found) memcpy(entries, all, found * sizeof *all);
    return *room = found, fits ? SUCCESS : TOO_SMALL;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long bus, unsigned *room, Process *entries) {
    return running_processes(bus - 1, COMPUTE, room, entries);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(long bus, unsigned *room, Process *entries) {
    return running_processes(bus - 1, GRAPHICS, room, entries);
}
