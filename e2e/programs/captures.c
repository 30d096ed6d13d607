/* Captures graphs over two streams while another thread launches, as a tenant whose work is timed
   beside a busy neighbour. Nothing may be added to a graph, and no capture may break. */
#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>

#include "check.h"

static CUcontext context;
static CUfunction spin;
static atomic_int is_done;

static void launch(CUstream stream, cuuint64_t nanoseconds) {
  OK(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&nanoseconds}, NULL));
}

static void *keep_launching(void *unused) {
  OK(cuCtxSetCurrent(context));
  while (!is_done) {
    CUstream stream;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    for (int at = 0; at < 30; at++) launch(stream, 20000);
    OK(cuStreamSynchronize(stream));
    launch(stream, 20000);
    OK(cuStreamDestroy(stream));
  }
  return unused;
}

static void start(void) {
  CUmodule module;
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuCtxSetCurrent(context));
  OK(cuModuleLoadData(&module, ""));
  OK(cuModuleGetFunction(&spin, module, "spin"));
}

int main(void) {
  CUstream first, second;
  CUevent fork, join;
  pthread_t other;
  OK(cuInit(0));
  start();
  OK(cuStreamCreate(&first, CU_STREAM_DEFAULT) | cuStreamCreate(&second, CU_STREAM_DEFAULT));
  OK(cuEventCreate(&fork, 0) | cuEventCreate(&join, 0));
  OK(pthread_create(&other, NULL, keep_launching, NULL));
  for (int round = 0; round < 20; round++) {
    CUgraph graph;
    CUgraphExec executable;
    size_t nodes;
    /* Batches are left open on every stream that the capture can be broken through. */
    for (int at = 0; at < 9; at++) launch((CUstream[]){first, second, NULL}[at / 3], 10000);
    OK(cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuEventRecord(fork, first) | cuStreamWaitEvent(second, fork, 0));
    for (int at = 0; at < 2000; at++) launch(at % 2 ? first : second, 1000);
    OK(cuEventRecord(join, second) | cuStreamWaitEvent(first, join, 0));
    OK(cuStreamEndCapture(first, &graph));
    CHECK(cuGraphGetNodes(graph, NULL, &nodes) == CUDA_SUCCESS && nodes == 2000);
    OK(cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphLaunch(executable, first));
    OK(cuStreamSynchronize(first));
    OK(cuGraphExecDestroy(executable) | cuGraphDestroy(graph));
  }
  is_done = 1;
  OK(pthread_join(other, NULL));

  /* A context may go, and the process end, with work still queued. */
  launch(NULL, 1000000);
  OK(cuDevicePrimaryCtxReset(0));
  start();
  /* Launches behind a kernel that never ends are held, but not for good. */
  launch(NULL, 3600000000000);
  for (int at = 0; at < 4; at++) launch(NULL, 1000);
  return 0;
}
