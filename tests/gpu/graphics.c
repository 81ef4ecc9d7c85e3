/* usage: graphics UUID MEBIBYTES
 *
 * Holds that much of the NVIDIA GPU with that UUID through EGL and OpenGL, as a renderer or a
 * desktop does. It prints "ready", and ends when its input does. It exits with NO_EGL if EGL is not
 * installed or does not list that GPU. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_EGL = 77, MAX_DEVICES = 64 };
/* From the registries of EGL and OpenGL. */
enum { PLATFORM_DEVICE = 0x313F, DEVICE_UUID = 0x335C, OPENGL_API = 0x30A2, NONE = 0x3038 };
enum { ARRAY_BUFFER = 0x8892, DYNAMIC_COPY = 0x88EA, R8 = 0x8229, RED = 0x1903, UNSIGNED_BYTE = 0x1401 };

static void *(*find_function)(const char *);

static void fail(int status, const char *what) {
    fprintf(stderr, "graphics: %s\n", what);
    exit(status);
}

static void *function(const char *name) {
    void *found = find_function(name);
    if (!found) fail(NO_EGL, name);
    return found;
}

#define CALL(result, name, types, ...) ((result(*) types)function(#name))(__VA_ARGS__)

static int has_uuid(void *device, const char *wanted) {
    unsigned char uuid[16];
    int size;
    char text[48] = "GPU-";
    if (!CALL(unsigned, eglQueryDeviceBinaryEXT, (void *, int, int, void *, int *), device, DEVICE_UUID, 16, uuid, &size))
        return 0;
    for (int byte = 0; byte < 16; byte++)
        sprintf(text + strlen(text), byte >= 4 && byte <= 10 && byte % 2 == 0 ? "-%02x" : "%02x", uuid[byte]);
    return !strcmp(text, wanted);
}

static void *find_device(const char *uuid) {
    void *devices[MAX_DEVICES];
    int count = 0;
    CALL(unsigned, eglQueryDevicesEXT, (int, void **, int *), MAX_DEVICES, devices, &count);
    for (int index = 0; index < count; index++)
        if (has_uuid(devices[index], uuid)) return devices[index];
    fail(NO_EGL, "EGL does not list the GPU");
    return NULL;
}

static void make_context(void *device) {
    int none = NONE;
    void *display = CALL(void *, eglGetPlatformDisplayEXT, (unsigned, void *, int *), PLATFORM_DEVICE, device, NULL);
    if (!CALL(unsigned, eglInitialize, (void *, int *, int *), display, NULL, NULL)) fail(1, "eglInitialize");
    CALL(unsigned, eglBindAPI, (unsigned), OPENGL_API);
    void *context = CALL(void *, eglCreateContext, (void *, void *, void *, int *), display, NULL, NULL, &none);
    if (!context || !CALL(unsigned, eglMakeCurrent, (void *, void *, void *, void *), display, NULL, NULL, context))
        fail(1, "cannot make a context");
}

/* The driver gives a buffer the GPU's memory only once the GPU has written to it. */
static void fill_buffer(long bytes) {
    unsigned buffer;
    unsigned char pattern = 0xa5;
    CALL(void, glGenBuffers, (int, unsigned *), 1, &buffer);
    CALL(void, glBindBuffer, (unsigned, unsigned), ARRAY_BUFFER, buffer);
    CALL(void, glBufferData, (unsigned, long, void *, unsigned), ARRAY_BUFFER, bytes, NULL, DYNAMIC_COPY);
    CALL(void, glClearBufferData, (unsigned, unsigned, unsigned, unsigned, void *), ARRAY_BUFFER, R8, RED, UNSIGNED_BYTE, &pattern);
    CALL(void, glFinish, (void));
    if (CALL(unsigned, glGetError, (void))) fail(1, "cannot fill a buffer");
}

int main(int argc, char **argv) {
    if (argc != 3) fail(2, "usage: graphics UUID MEBIBYTES");
    void *egl = dlopen("libEGL.so.1", RTLD_NOW);
    if (!egl) fail(NO_EGL, dlerror());
    find_function = dlsym(egl, "eglGetProcAddress");
    make_context(find_device(argv[1]));
    for (int left = atoi(argv[2]); left > 0; left -= 256) fill_buffer((long)(left < 256 ? left : 256) << 20);
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) continue;
}
