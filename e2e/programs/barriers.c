/* An event on the legacy stream waits for every blocking stream, and they for it. Once there is
   such a stream, no event may come later than its launch, or it could join two kernels that wait
   for each other. With DRIVER defined, this is a driver that counts events. */
#ifdef DRIVER
#define cuEventRecord uncounted
#include "../../crates/gpuslice/benches/programs/null_driver.c"
#undef cuEventRecord

int events;
int cuEventRecord(void) { return ++events, 0; }
NOTHING(cuStreamCreate)
#else
#include <cuda.h>

#include "check.h"

extern volatile int events;

static void launch(CUstream stream) { OK(cuLaunchKernel(NULL, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL)); }

int main(int count, char **arguments) {
  CUcontext context;
  CUstream stream;
  OK(cuInit(0) | cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuCtxSetCurrent(context) | cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  /* Until launches share a batch, and one is left open. */
  for (int before = -1; events == 0 || events != before; launch(NULL)) before = events;
  if (count > 1 && arguments[1][0] == 'p')
    launch(CU_STREAM_PER_THREAD);
  else
    OK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  CHECK(events % 2 == 0);
  for (int at = 0; at < 100; at++) {
    int before = events;
    launch(NULL);
    CHECK(events % 2 == 0 && events <= before + 2);
  }
  return 0;
}
#endif
