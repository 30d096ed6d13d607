/* A library that asks the loader things from its own place in the search order. */
#define _GNU_SOURCE
#include <dlfcn.h>

int plugin_own(void) { return 7; }

/* The result passes through `found`, so that this is the caller and not a tail call's. */
void *plugin_look_up(void *handle, const char *name) {
  void *volatile found = dlsym(handle, name);
  return found;
}

#ifdef WITH_DRIVER
#include <cuda.h>

int plugin_total_mib(void) {
  size_t total;
  return cuInit(0) == 0 && cuDeviceTotalMem(&total, 0) == 0 ? (int)(total >> 20) : -1;
}
#endif
