/* A driver that does nothing, so that all the time spent in a call is an interposer's. It has one
   GPU, whose UUID is given as UUID_HIGH and UUID_LOW. */
#include <stddef.h>
#include <stdint.h>

#define CONTEXT 0x1000
#define TOTAL ((size_t)15360 << 20)
#define NOTHING(name) \
  int name(void) { return 0; }
#define GIVES(name, type, value) \
  int name(type *out) {          \
    *out = value;                \
    return 0;                    \
  }

static uint64_t next_address = (uint64_t)1 << 40;

NOTHING(cuInit)
NOTHING(cuCtxSetCurrent)
NOTHING(cuCtxSynchronize)
NOTHING(cuDevicePrimaryCtxRelease_v2)
NOTHING(cuMemFree_v2)
NOTHING(cuLaunchKernel)
NOTHING(cuCtxPushCurrent_v2)
NOTHING(cuCtxPopCurrent_v2)
NOTHING(cuEventRecord)
NOTHING(cuEventQuery)
NOTHING(cuEventDestroy_v2)
NOTHING(cuThreadExchangeStreamCaptureMode)
GIVES(cuEventCreate, uintptr_t, CONTEXT + 16)
GIVES(cuEventElapsedTime, float, 0.001f)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 40)
GIVES(cuDeviceTotalMem_v2, size_t, TOTAL)
GIVES(cuDevicePrimaryCtxRetain, uintptr_t, CONTEXT)
GIVES(cuCtxGetCurrent, uintptr_t, CONTEXT)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuMemAlloc_v2, uint64_t, next_address += 2 << 20)

int cuDeviceGetUuid(uint64_t uuid[2]) {
  uuid[0] = __builtin_bswap64(UUID_HIGH);
  uuid[1] = __builtin_bswap64(UUID_LOW);
  return 0;
}
