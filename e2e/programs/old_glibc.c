/* Reaches the driver both ways on the oldest supported glibc, as a tenant with 1 GiB. */
#define _GNU_SOURCE
#include <cuda.h>
#include <gnu/libc-version.h>
#ifdef WITH_LIBDL
#include <dlfcn.h>
#endif

#include "check.h"

int main(void) {
  CUcontext context;
  CUdeviceptr block;
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuMemAlloc(&block, 600 * MIB));
  REFUSED(cuMemAlloc(&block, 600 * MIB));
#ifdef WITH_LIBDL
  CUresult (*found)(CUdeviceptr *, size_t) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2");
  REFUSED(found(&block, 600 * MIB));
#endif
  puts(gnu_get_libc_version());
  return 0;
}
