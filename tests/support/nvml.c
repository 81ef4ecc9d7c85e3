/* A stand-in for libnvidia-ml.so.1, with the calls that steprun makes.
 *
 * It has four GPUs, on buses 1 to 4. The first and third are joined by NVLink, as are the second
 * and fourth. The environment changes that:
 *   NVML_FAULT     hang, crash, mismatch or hang-sampling; lost or stuck (the second GPU)
 *   NVML_SWITCHED  every link goes to a switch
 *   NVML_MIG       the first GPU is in MIG mode, with the instances 1 and 5 unless this is "empty"
 *   NVML_PERSISTENT  the GPUs are in persistence mode
 *   NVML_WSL       they have no minor numbers
 *   NVML_DENIED    the bus of a GPU that the caller may not open
 * Each start adds a line to NVML_LOG, and each sample one to NVML_SAMPLES. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, GPU_IS_LOST = 15,
       LIB_RM_VERSION_MISMATCH = 18 };

typedef struct { unsigned bus, gi; } Device;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, ids, subsystem; char id[32]; } PciInfo;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

static Device cards[] = {{1, 0}, {2, 0}, {3, 0}, {4, 0}}, instances[] = {{1, 1}, {1, 5}};

static int has_fault(const char *name) {
    return getenv("NVML_FAULT") && !strcmp(getenv("NVML_FAULT"), name);
}

static void note(const char *variable) {
    FILE *log = getenv(variable) ? fopen(getenv(variable), "a") : NULL;
    if (log) {
        fprintf(log, "%d\n", getpid());
        fclose(log);
    }
}

static int at_bus(unsigned bus, PciInfo *pci) {
    pci->bus = bus;
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", bus);
    return SUCCESS;
}

int nvmlInit_v2(void) {
    note("NVML_LOG");
    while (has_fault("hang")) pause();
    if (has_fault("crash")) _exit(1);
    return has_fault("mismatch") ? LIB_RM_VERSION_MISMATCH : SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 4, SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (index >= 4) return INVALID_ARGUMENT;
    if (index == 1 && has_fault("lost")) return GPU_IS_LOST;
    while (index == 1 && has_fault("stuck")) pause();
    if (getenv("NVML_DENIED") && atoi(getenv("NVML_DENIED")) == (int)index + 1) return NO_PERMISSION;
    return *device = &cards[index], SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Device **device) {
    unsigned bus;
    return sscanf(id, "%*x:%x:", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus - 1, device) : NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(Device *device, PciInfo *pci) { return at_bus(device->bus, pci); }

int nvmlDeviceGetMinorNumber(Device *device, unsigned *minor) {
    return getenv("NVML_WSL") ? NOT_SUPPORTED : (*minor = 4 - device->bus, SUCCESS);
}

int nvmlDeviceGetPersistenceMode(Device *device, unsigned *mode) { return *mode = !!getenv("NVML_PERSISTENT"), SUCCESS; }

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    snprintf(uuid, size, device->gi ? "MIG-%u-%u" : "GPU-%u%u", device->bus, device->gi);
    return SUCCESS;
}

int nvmlDeviceGetName(Device *device, char *name, unsigned size) {
    const char *profile = device->gi == 1 ? " MIG 3g.20gb" : device->gi ? " MIG 2g.10gb" : "";
    snprintf(name, size, "NVIDIA A100-SXM4-40GB%s", profile);
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    return *current = *pending = getenv("NVML_MIG") && device->bus == 1, SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) { return *count = 7, SUCCESS; }

/* The slots that are in use need not be the first, nor in the order of the instances' ids. */
int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned slot, Device **device) {
    if (!getenv("NVML_MIG") || card->bus != 1 || (slot != 1 && slot != 3)) return NOT_FOUND;
    if (!strcmp(getenv("NVML_MIG"), "empty")) return NOT_FOUND;
    return *device = &instances[slot == 1], SUCCESS;
}

int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) { return *id = device->gi, SUCCESS; }
int nvmlDeviceGetComputeInstanceId(Device *device, unsigned *id) { return *id = 0, SUCCESS; }

int nvmlDeviceGetNvLinkState(Device *device, unsigned link, unsigned *active) {
    return link < 12 ? (*active = link >= 2, SUCCESS) : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *device, unsigned link, PciInfo *pci) {
    if (link < 2) return at_bus(device->bus % 4 + 1, pci); /* left over on a link that is down */
    return at_bus(getenv("NVML_SWITCHED") ? 0xc4 : (device->bus + 1) % 4 + 1, pci);
}

static int samples[5][8];

int nvmlDeviceGetUtilizationRates(Device *device, Utilization *rates) {
    samples[device->bus][device->gi]++;
    note("NVML_SAMPLES");
    while (has_fault("hang-sampling")) pause();
    if (device->gi) return NOT_SUPPORTED;
    return rates->gpu = 20 * device->bus, SUCCESS;
}

/* The first two samples are the peak, since steprun may take one before the step starts. */
int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory *memory) {
    return memory->used = samples[device->bus][device->gi] > 1 ? 1ull << 20 : 3ull << 30, SUCCESS;
}
