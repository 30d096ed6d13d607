// Takes an idle A100-40 through MIG mode, instances and compute mode. With -DREAL_HEADER it is
// built against NVIDIA's nvml.h.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef REAL_HEADER
#include <nvml.h>
#else
typedef unsigned u;
typedef void *nvmlDevice_t, *nvmlGpuInstance_t, *nvmlComputeInstance_t, *nvmlEventSet_t;
typedef u nvmlReturn_t, nvmlComputeMode_t;
typedef struct { u start, size; } nvmlGpuInstancePlacement_t;
typedef struct { u id, p2p, sliceCount, instanceCount, multiprocessorCount, copy, decoderCount, rest[3]; unsigned long long memorySizeMB; } nvmlGpuInstanceProfileInfo_t;
typedef struct { u id, sliceCount, instanceCount, multiprocessorCount, rest[5]; } nvmlComputeInstanceProfileInfo_t;
typedef struct { void *device; u id, profileId; nvmlGpuInstancePlacement_t placement; } nvmlGpuInstanceInfo_t;
typedef struct { void *device, *gpuInstance; u id, profileId; nvmlGpuInstancePlacement_t placement; } nvmlComputeInstanceInfo_t;
typedef struct { u multiprocessorCount, rest[5], gpuInstanceSliceCount, computeInstanceSliceCount; unsigned long long memorySizeMB; } nvmlDeviceAttributes_t;
typedef struct { u pid; unsigned long long usedGpuMemory; u gpuInstanceId, computeInstanceId; } nvmlProcessInfo_t;
typedef struct { void *device; unsigned long long eventType, eventData; u gpuInstanceId, computeInstanceId; } nvmlEventData_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;
int nvmlInit_v2(void), nvmlDeviceGetHandleByIndex_v2(u, void *), nvmlDeviceGetHandleByUUID(char *, void *),
    nvmlDeviceGetMigMode(void *, u *, u *), nvmlDeviceSetMigMode(void *, u, u *),
    nvmlDeviceGetComputeMode(void *, u *), nvmlDeviceSetComputeMode(void *, u),
    nvmlDeviceGetGpuInstanceProfileInfo(void *, u, void *),
    nvmlDeviceGetGpuInstancePossiblePlacements_v2(void *, u, void *, u *),
    nvmlDeviceGetGpuInstanceRemainingCapacity(void *, u, u *), nvmlDeviceCreateGpuInstance(void *, u, void *),
    nvmlDeviceCreateGpuInstanceWithPlacement(void *, u, void *, void *),
    nvmlDeviceGetGpuInstances(void *, u, void *, u *), nvmlGpuInstanceGetInfo(void *, void *),
    nvmlGpuInstanceGetComputeInstanceProfileInfo(void *, u, u, void *),
    nvmlGpuInstanceCreateComputeInstance(void *, u, void *), nvmlComputeInstanceGetInfo_v2(void *, void *),
    nvmlDeviceGetMigDeviceHandleByIndex(void *, u, void *), nvmlDeviceGetAttributes_v2(void *, void *),
    nvmlDeviceGetName(void *, char *, u), nvmlDeviceGetUUID(void *, char *, u), nvmlDeviceGetMemoryInfo(void *, void *),
    nvmlDeviceGetComputeRunningProcesses_v3(void *, u *, void *), nvmlEventSetCreate(void *),
    nvmlDeviceRegisterEvents(void *, unsigned long long, void *), nvmlEventSetWait_v2(void *, void *, u),
    nvmlComputeInstanceDestroy(void *), nvmlGpuInstanceDestroy(void *);
#endif

enum { INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, RESET = 16, IN_USE = 19, NO_ROOM = 23 };
#define CHECK(it) ((it) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #it), exit(1)))
#define OK(call) CHECK((int)(call) == 0)
#define FAILS(code, call) CHECK((int)(call) == code)
#define SIMCTL(words) OK(system("\"$GPUSLICE\" simctl " words))

int main(void) {
    nvmlDevice_t gpu, mig, found;
    nvmlReturn_t status;
    nvmlComputeMode_t mode;
    unsigned now, pending, count;
    OK(nvmlInit_v2());
    OK(nvmlDeviceGetHandleByIndex_v2(0, &gpu));

    nvmlGpuInstanceProfileInfo_t three, none;
    nvmlGpuInstancePlacement_t places[8];
    nvmlGpuInstance_t instance, other, listed[2];
    OK(nvmlDeviceGetGpuInstanceProfileInfo(gpu, 2, &three));
    CHECK(three.id == 9 && three.instanceCount == 2 && three.decoderCount == 2 && three.memorySizeMB == 19968);
    FAILS(UNSUPPORTED, nvmlDeviceGetGpuInstanceProfileInfo(gpu, 5, &none));
    FAILS(INVALID, nvmlDeviceGetGpuInstanceProfileInfo(gpu, 18, &none));
    OK(nvmlDeviceGetGpuInstancePossiblePlacements_v2(gpu, three.id, places, &count));
    CHECK(count == 2 && places[1].start == 4 && places[1].size == 4);
    FAILS(UNSUPPORTED, nvmlDeviceCreateGpuInstance(gpu, three.id, &instance));

    OK(nvmlDeviceSetComputeMode(gpu, 3));
    CHECK(!nvmlDeviceGetComputeMode(gpu, &mode) && mode == 3);
    SIMCTL("process 0 4999999 1");
    CHECK(!nvmlDeviceSetMigMode(gpu, 1, &status) && (int)status == IN_USE);
    CHECK(!nvmlDeviceGetMigMode(gpu, &now, &pending) && !now && pending);
    SIMCTL("exit 4999999");
    CHECK(!nvmlDeviceSetMigMode(gpu, 1, &status) && !status);
    FAILS(UNSUPPORTED, nvmlDeviceSetComputeMode(gpu, 0));

    nvmlGpuInstanceInfo_t info;
    OK(nvmlDeviceCreateGpuInstanceWithPlacement(gpu, three.id, &places[1], &instance));
    FAILS(NO_ROOM, nvmlDeviceCreateGpuInstanceWithPlacement(gpu, three.id, &places[1], &other));
    CHECK(!nvmlDeviceGetGpuInstanceRemainingCapacity(gpu, three.id, &count) && count == 1);
    CHECK(!nvmlDeviceGetGpuInstances(gpu, three.id, listed, &count) && count == 1 && listed[0] == instance);
    OK(nvmlGpuInstanceGetInfo(instance, &info));
    CHECK(info.device == gpu && info.id == 2 && info.profileId == 9 && info.placement.start == 4);

    nvmlComputeInstanceProfileInfo_t one;
    nvmlComputeInstance_t first, second;
    nvmlComputeInstanceInfo_t part;
    OK(nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, 0, 0, &one));
    CHECK(one.instanceCount == 3 && one.multiprocessorCount == 14);
    OK(nvmlGpuInstanceCreateComputeInstance(instance, one.id, &first));
    OK(nvmlGpuInstanceCreateComputeInstance(instance, one.id, &second));
    OK(nvmlComputeInstanceGetInfo_v2(second, &part));
    CHECK(part.gpuInstance == instance && part.id == 1 && part.placement.start == 1);
    OK(nvmlComputeInstanceDestroy(first));
    FAILS(INVALID, nvmlComputeInstanceDestroy(first));
    FAILS(NOT_FOUND, nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0, &mig));
    OK(nvmlDeviceGetMigDeviceHandleByIndex(gpu, 1, &mig));

    char text[96];
    nvmlDeviceAttributes_t has;
    OK(nvmlDeviceGetAttributes_v2(mig, &has));
    CHECK(has.gpuInstanceSliceCount == 3 && has.computeInstanceSliceCount == 1 && has.memorySizeMB == 19968);
    CHECK(!nvmlDeviceGetName(mig, text, 96) && !strcmp(text, "NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb"));
    CHECK(!nvmlDeviceGetUUID(mig, text, 96) && !nvmlDeviceGetHandleByUUID(text, &found) && found == mig);

    nvmlProcessInfo_t process;
    nvmlMemory_t memory;
    nvmlEventSet_t set;
    nvmlEventData_t event;
    CHECK(!nvmlEventSetCreate(&set) && !nvmlDeviceRegisterEvents(gpu, 8, set));
    SIMCTL("process 0 4999999 100 --instance 1");
    SIMCTL("xid 0 94 --instance 1");
    count = 1;
    OK(nvmlDeviceGetComputeRunningProcesses_v3(gpu, &count, &process));
    CHECK(count == 1 && process.gpuInstanceId == 2 && process.computeInstanceId == 1);
    CHECK(!nvmlDeviceGetMemoryInfo(mig, &memory) && memory.free == 19868ull << 20);
    OK(nvmlEventSetWait_v2(set, &event, 0));
    CHECK(event.device == gpu && event.gpuInstanceId == 2 && event.computeInstanceId == 1);

    FAILS(IN_USE, nvmlComputeInstanceDestroy(second));
    SIMCTL("exit 4999999");
    FAILS(IN_USE, nvmlGpuInstanceDestroy(instance));
    OK(nvmlComputeInstanceDestroy(second));
    OK(nvmlGpuInstanceDestroy(instance));
    SIMCTL("need-reset 0");
    CHECK(!nvmlDeviceSetMigMode(gpu, 0, &status) && (int)status == RESET);

    SIMCTL("fail-after 2");
    OK(nvmlDeviceCreateGpuInstance(gpu, three.id, &instance));
    OK(nvmlGpuInstanceCreateComputeInstance(instance, 2, &first));
    nvmlComputeInstanceDestroy(first);
    CHECK(!"killed");
}
