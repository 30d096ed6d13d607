/* A program with no use for a GPU, built in the ways that preloads are known to break. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "check.h"

int main(void) {
#ifndef STATIC
  CHECK(dlsym(RTLD_DEFAULT, "puts") && dlsym(RTLD_NEXT, "puts"));
  CHECK(!dlsym(RTLD_DEFAULT, "cuInit") && dlerror());
#endif
  puts("as before");
  return 0;
}
