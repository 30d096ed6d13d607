/* Linked straight to the driver, as a tenant with 1 GiB. The frameworks' habits, case by case. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <errno.h>
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define BUDGET (1024 * MIB)
#define MOST (600 * MIB)

static CUcontext primary;
static const CUmemLocation ON_DEVICE = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static const CUmemLocation ON_HOST = {.type = CU_MEM_LOCATION_TYPE_HOST_NUMA};

static int has_room(void) {
  CUdeviceptr block;
  CUresult result = cuMemAlloc(&block, MOST);
  CHECK(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY);
  return result == CUDA_SUCCESS && cuMemFree(block) == CUDA_SUCCESS;
}

static void queries(void) {
  size_t available, total;
  CUdeviceptr block;
  OK(cuMemGetInfo(&available, &total));
  CHECK(total == BUDGET && available < total);
  /* The agent may correct the context's charge at any moment, but only downwards here. */
  OK(cuMemAlloc(&block, available));
  OK(cuMemFree(block));
  REFUSED(cuMemAlloc(&block, (size_t)-1));
  CHECK(cuMemAlloc(&block, 0) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemAlloc(NULL, MOST) == CUDA_ERROR_INVALID_VALUE && has_room());

  nvmlDevice_t device;
  nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
  OK(nvmlInit());
  OK(nvmlDeviceGetHandleByIndex(0, &device));
  OK(nvmlDeviceGetMemoryInfo_v2(device, &memory));
  CHECK(memory.total == BUDGET && memory.used + memory.free + memory.reserved == BUDGET);
  /* The tenant holds no slot of the other GPU. */
  OK(nvmlDeviceGetHandleByIndex(1, &device));
  OK(nvmlDeviceGetMemoryInfo_v2(device, &memory));
  CHECK(memory.total == 15360 * MIB);
}

static void errno_is_kept(void) {
  CUdeviceptr block;
  errno = EDOM;
  REFUSED(cuMemAlloc(&block, BUDGET));
  CHECK(errno == EDOM);
}

static CUresult create_context(CUcontext *context) {
#if CUDA_VERSION >= 13000
  return cuCtxCreate(context, NULL, 0, 0);
#else
  return cuCtxCreate(context, 0, 0);
#endif
}

static void contexts(void) {
  CUcontext made[16];
  CUdeviceptr block;
  OK(create_context(&made[0]));
  OK(cuMemAlloc(&block, MOST));
  /* The primary context's end takes only its own memory. */
  OK(cuDevicePrimaryCtxReset(0));
  CHECK(!has_room());
  OK(cuCtxDestroy(made[0]));
  OK(cuDevicePrimaryCtxRetain(&primary, 0));
  OK(cuCtxSetCurrent(primary));
  CHECK(has_room());

  int count = 0;
  while (count < 16 && create_context(&made[count]) == CUDA_SUCCESS) count++;
  CHECK(count > 4 && count < 10);
  while (count > 0) OK(cuCtxDestroy(made[--count]));
}

static void what_is_free(void) {
  CUdeviceptr block, imported, on_host;
  CUipcMemHandle shared;
  CUarray sparse;
  CUmemoryPool pool;
  CUmemGenericAllocationHandle handle;
  OK(cuMemAlloc(&block, MOST));
  OK(cuIpcGetMemHandle(&shared, block));
  OK(cuIpcOpenMemHandle(&imported, shared, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  OK(cuIpcCloseMemHandle(imported));
  CHECK(!has_room());
  CUDA_ARRAY3D_DESCRIPTOR huge = {16384, 16384, 0, CU_AD_FORMAT_FLOAT, 4, CUDA_ARRAY3D_SPARSE};
  OK(cuArray3DCreate(&sparse, &huge));
  huge.Flags = 0;
  REFUSED(cuArray3DCreate(&sparse, &huge));
  CUmemAllocationProp host = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = ON_HOST};
  OK(cuMemCreate(&handle, 2 * BUDGET, &host, 0));
  CUmemPoolProps host_pool = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = ON_HOST};
  OK(cuMemPoolCreate(&pool, &host_pool));
  OK(cuMemAllocFromPoolAsync(&on_host, 2 * BUDGET, pool, NULL));
  OK(cuMemFreeAsync(block, NULL));
}

static void virtual_memory(void) {
  CUmemAllocationProp device = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = ON_DEVICE};
  CUmemGenericAllocationHandle handle, again;
  CUdeviceptr range;
  OK(cuMemAddressReserve(&range, 100 * BUDGET, 0, 0, 0));
  OK(cuMemCreate(&handle, MOST, &device, 0));
  OK(cuMemMap(range, MOST, 0, handle, 0));
  OK(cuMemMap(range + MOST, MOST, 0, handle, 0));
  OK(cuMemRelease(handle));
  OK(cuMemRetainAllocationHandle(&again, (void *)(range + 1)));
  CHECK(cuMemUnmap(range, MOST + 2 * MIB) == CUDA_ERROR_INVALID_VALUE);
  OK(cuMemUnmap(range, 2 * MOST));
  CHECK(!has_room());
  OK(cuMemRelease(again));
}

static void a_cache_is_trimmed_without_breaking_a_capture(void) {
  CUmemoryPool pool, other;
  CUstream stream;
  CUdeviceptr block;
  CUgraph graph;
  cuuint64_t everything = -1, reserved;
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &everything));
  for (int round = 0; round < 2; round++) {
    OK(cuMemAllocAsync(&block, MOST, NULL));
    OK(cuMemFreeAsync(block, NULL));
    OK(cuStreamSynchronize(NULL));
  }
  OK(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved));
  CHECK(reserved >= MOST);

  CUmemPoolProps device = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = ON_DEVICE};
  OK(cuMemPoolCreate(&other, &device));
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(cuMemAllocFromPoolAsync(&block, MOST, other, NULL));
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuMemFree(block));
}

static void a_free_that_is_still_queued_is_waited_for(void) {
  CUmodule module;
  CUfunction spin;
  CUdeviceptr block;
  cuuint64_t nanoseconds = 50000000;
  OK(cuModuleLoadData(&module, ""));
  OK(cuModuleGetFunction(&spin, module, "spin"));
  OK(cuMemAllocAsync(&block, MOST, NULL));
  OK(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&nanoseconds}, NULL));
  OK(cuMemFreeAsync(block, NULL));
}

static CUgraph allocating(size_t bytes, CUdeviceptr *address) {
  CUgraph graph;
  CUgraphNode node;
  CUDA_MEM_ALLOC_NODE_PARAMS parameters = {
      .poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = ON_DEVICE},
      .bytesize = bytes};
  OK(cuGraphCreate(&graph, 0));
  OK(cuGraphAddMemAllocNode(&node, graph, NULL, 0, &parameters));
  *address = parameters.dptr;
  return graph;
}

static void graphs(void) {
  CUgraphExec executable;
  CUdeviceptr address;
  CUDA_GRAPH_INSTANTIATE_PARAMS uploading = {.flags = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
  CUgraph too_large = allocating(BUDGET, &address);
  REFUSED(cuGraphInstantiateWithParams(&executable, too_large, &uploading));
  CHECK(uploading.result_out == CUDA_GRAPH_INSTANTIATE_ERROR);
  OK(cuGraphInstantiate(&executable, too_large, 0));
  REFUSED(cuGraphUpload(executable, NULL));
  REFUSED(cuGraphLaunch(executable, NULL));

  OK(cuGraphInstantiate(&executable, allocating(MOST, &address), 0));
  for (int round = 0; round < 3; round++) {
    OK(cuGraphLaunch(executable, NULL));
    CHECK(!has_room());
    OK(cuMemFreeAsync(address, NULL));
  }

  /* Each fits by itself, and has been seen to. */
  CUgraphExec second;
  CUdeviceptr unused;
  OK(cuGraphInstantiate(&second, allocating(MOST, &unused), 0));
  OK(cuGraphUpload(second, NULL));
  OK(cuGraphLaunch(executable, NULL));
  REFUSED(cuGraphLaunch(second, NULL));
  OK(cuMemFreeAsync(address, NULL));
}

static atomic_int holders;

static void *race(void *unused) {
  OK(cuCtxSetCurrent(primary));
  for (int round = 0; round < 2000; round++) {
    CUdeviceptr block;
    if (cuMemAlloc(&block, MOST) != CUDA_SUCCESS) continue;
    CHECK(atomic_fetch_add(&holders, 1) == 0);
    atomic_fetch_sub(&holders, 1);
    OK(cuMemFree(block));
  }
  return unused;
}

/* Two of these fit together, so neither is ever refused. */
static void *share_a_pool(void *unused) {
  OK(cuCtxSetCurrent(primary));
  for (int round = 0; round < 2000; round++) {
    CUdeviceptr block;
    OK(cuMemAllocAsync(&block, 384 * MIB, NULL));
    OK(cuMemFreeAsync(block, NULL));
    OK(cuStreamSynchronize(NULL));
  }
  return unused;
}

static void together(int count, void *(*work)(void *)) {
  pthread_t workers[4];
  for (int at = 0; at < count; at++) OK(pthread_create(&workers[at], NULL, work, NULL));
  for (int at = 0; at < count; at++) OK(pthread_join(workers[at], NULL));
}

static atomic_int is_watching;

static void *watch_memory(void *unused) {
  size_t available, total;
  nvmlDevice_t device;
  nvmlMemory_t memory;
  OK(cuCtxSetCurrent(primary));
  OK(nvmlDeviceGetHandleByIndex(0, &device));
  while (is_watching) OK(cuMemGetInfo(&available, &total) | nvmlDeviceGetMemoryInfo(device, &memory));
  return unused;
}

/* A child would hang if the other thread had held the loader's lock at the fork. */
static void forks_beside_a_monitor(void) {
  pthread_t monitor;
  int status;
  is_watching = 1;
  OK(pthread_create(&monitor, NULL, watch_memory, NULL));
  for (int round = 0; round < 400; round++) {
    if (fork() == 0) _exit(alarm(20) || !dlopen("libresolv.so.2", RTLD_NOW));
    CHECK(wait(&status) > 0 && status == 0);
  }
  is_watching = 0;
  OK(pthread_join(monitor, NULL));
}

static void threads(void) {
  cuuint64_t nothing = 0;
  CUmemoryPool pool;
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &nothing));
  together(4, race);
  together(2, share_a_pool);
}

/* Runs this program again in a child, and returns once that has said a word. */
static pid_t start(const char *role) {
  int line[2];
  char word;
  OK(pipe(line));
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    CUdeviceptr block;
    CHECK(cuMemAlloc(&block, BUDGET) == CUDA_ERROR_NOT_INITIALIZED);
    CHECK(dup2(line[1], STDOUT_FILENO) == STDOUT_FILENO && setpgid(0, 0) == 0);
    execl("/proc/self/exe", "routes", role, (char *)NULL);
    exit(1);
  }
  OK(close(line[1]));
  CHECK(read(line[0], &word, 1) == 1);
  OK(close(line[0]));
  return child;
}

static void play(const char *role) {
  CUdeviceptr block;
  OK(cuMemAlloc(&block, MOST));
  if (strcmp(role, "exec") == 0) execlp("sh", "sh", "-c", "echo; exec sleep 60", (char *)NULL);
  /* A worker that outlives its parent, as a data loader's may. Then every descriptor is closed. */
  if (fork() != 0) CHECK(write(STDOUT_FILENO, "\n", 1) == 1);
  for (int descriptor = 0; descriptor < 256; descriptor++) close(descriptor);
  sleep(60);
}

static void processes(void) {
  pid_t holder = start("hold");
  CHECK(!has_room());
  OK(kill(holder, SIGKILL));
  CHECK(waitpid(holder, NULL, 0) == holder && has_room());
  OK(kill(-holder, SIGKILL));

  pid_t replaced = start("exec");
  CHECK(has_room());
  OK(kill(replaced, SIGKILL));
}

int main(int count, char **arguments) {
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&primary, 0));
  OK(cuCtxSetCurrent(primary));
  if (count > 1) {
    play(arguments[1]);
    return 0;
  }
  void (*cases[])(void) = {errno_is_kept,  queries, contexts, what_is_free,
                           virtual_memory, a_cache_is_trimmed_without_breaking_a_capture,
                           threads,        graphs,  a_free_that_is_still_queued_is_waited_for,
                           forks_beside_a_monitor, processes};
  for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
    cases[at]();
    CHECK(has_room());
  }
  return 0;
}
