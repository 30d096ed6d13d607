/* resolution CUDART: every look-up of the real runtime, and every variant in the headers, must
   come back as the wrapper of that very variant or as the driver gave it. Prints both counts. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "check.h"
#include "listed_driver.h"

int cuGetProcAddress(const char *, void **, int, unsigned long);
int cuGetProcAddress_v2(const char *, void **, int, unsigned long, int *);

/* Returns whether it was wrapped. */
static int verify(const char *name, int version, unsigned long flags) {
  const struct Variant *meant = listed(name, version, flags);
  void *wrapper = meant ? dlvsym(RTLD_DEFAULT, meant->symbol, "GPUSLICE") : NULL;
  /* Without the shim's version, that finds the driver's own. */
  if (meant && wrapper == meant->exported) wrapper = NULL;
  for (int private = 0; private < 2; private++) {
    void *untouched = !meant ? NULL : private ? meant->private_entry : meant->exported, *older, *newer;
    /* The shim cannot be sure which call a private entry of this name is. */
    int is_unsure = private && strcmp(name, "cuGraphInstantiate") == 0 && version >= 12000;
    hands_out_private_entries = private;
    OK(cuGetProcAddress(name, &older, version, flags));
    OK(cuGetProcAddress_v2(name, &newer, version, flags, NULL));
    if (older != newer || newer != (wrapper && !is_unsure ? wrapper : untouched)) {
      fprintf(stderr, "%s at %d with flags %lu is wrong\n", name, version, flags);
      exit(1);
    }
  }
  return wrapper != NULL;
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  void *runtime = dlopen(arguments[1], RTLD_NOW);
  CHECK(runtime);
  int (*count_devices)(int *) = dlsym(runtime, "cudaGetDeviceCount");
  int devices, wrapped = 0;
  /* It resolves everything, and then gives up for want of the driver's private tables. */
  count_devices(&devices);
  int made = look_up_count;
  for (int at = 0; at < made; at++) {
    CHECK(strstr(look_ups[at].caller, "libgpuslice"));
    wrapped += verify(look_ups[at].name, look_ups[at].version, look_ups[at].flags);
  }
  for (const struct Variant *it = variants; it->family; it++)
    for (unsigned long flags = 0; flags < 3; flags++) {
      verify(it->family, it->since - 1, flags);
      verify(it->family, it->since, flags);
      verify(it->family, NEWEST, flags);
    }
  /* A later driver's private entry may take other arguments. */
  void *later;
  OK(cuGetProcAddress("cuMemAlloc", &later, NEWEST + 1000, 0));
  CHECK(later == listed("cuMemAlloc", NEWEST, 0)->private_entry);
  printf("%d %d\n", made, wrapped);
  return 0;
}
