/* loader PLUGIN DRIVER_PLUGIN TOTAL_MIB: the loader's answers, which must be the same with the
   shim as without it. Only the memory total differs. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "check.h"

typedef void *LookUp(void *, const char *);
typedef int TotalMem(size_t *, int);

static int entries(const char *path) {
  DIR *folder = opendir(path);
  int count = 0;
  CHECK(folder);
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static int has_ledger(void) {
  char line[4096];
  int found = 0;
  FILE *maps = fopen("/proc/self/maps", "r");
  CHECK(maps);
  while (fgets(line, sizeof line, maps)) found |= strstr(line, "/ledger") != NULL;
  fclose(maps);
  return found;
}

static int total_mib(TotalMem *ask) {
  size_t total;
  CHECK(ask && !dlerror());
  OK(ask(&total, 0));
  return (int)(total / MIB);
}

int main(int count, char **arguments) {
  CHECK(count == 4);
  int expected = atoi(arguments[3]);
  const char *name = "cuDeviceTotalMem_v2";

  errno = EDOM;
  CHECK(dlsym(RTLD_NEXT, "puts") && !dlerror() && errno == EDOM);
  CHECK(!dlsym(RTLD_DEFAULT, "absent") && strstr(dlerror(), "absent") && !dlerror());
  /* No probe finds a driver that is not there. */
  CHECK(!dlsym(RTLD_DEFAULT, "cuInit") && strstr(dlerror(), "cuInit"));
  CHECK(!dlsym(RTLD_NEXT, "cuInit") && dlerror());
  CHECK(!dlsym(dlopen(NULL, RTLD_NOW), "nvmlDeviceGetMemoryInfo") && dlerror());

  void *plugin = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
  LookUp *from_plugin = dlsym(plugin, "plugin_look_up");
  CHECK(from_plugin(RTLD_DEFAULT, "plugin_own") && !dlsym(RTLD_DEFAULT, "plugin_own"));
  CHECK(!from_plugin(RTLD_NEXT, "plugin_own") && from_plugin(RTLD_NEXT, "puts"));

  /* The driver is now loaded, but only that plugin can see it. */
  void *user = dlopen(arguments[2], RTLD_NOW | RTLD_LOCAL);
  LookUp *from_user = dlsym(user, "plugin_look_up");
  CHECK(!dlsym(RTLD_DEFAULT, name) && dlerror() && !from_plugin(RTLD_DEFAULT, name) && dlerror());
  CHECK(!dlsym(plugin, name) && dlerror() && !dlsym(user, "cuMemAlloc_v9") && dlerror());
  CHECK(!has_ledger() && entries("/proc/self/task") == 3);

  int (*linked_total)(void) = dlsym(user, "plugin_total_mib");
  CHECK(!dlsym(plugin, "absent") && linked_total() == expected && strstr(dlerror(), "absent"));
  CHECK(total_mib(dlsym(user, name)) == expected);
  CHECK(total_mib(from_user(RTLD_DEFAULT, name)) == expected);
  CHECK(total_mib(from_user(RTLD_NEXT, name)) == expected);
  CHECK(dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL));
  errno = EDOM;
  TotalMem *global = dlsym(RTLD_DEFAULT, name);
  CHECK(errno == EDOM && total_mib(global) == expected);
  CHECK(total_mib(dlsym(RTLD_NEXT, name)) == expected);
  CHECK(entries("/proc/self/task") == 3);
  return 0;
}
