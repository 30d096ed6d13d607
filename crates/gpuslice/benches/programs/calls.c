/* calls LIVE: prints the nanoseconds of an allocation and its free, with so many others live,
   or with `launch` those of a launch. It fails unless something refuses what is past the budget, when given a second argument. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(uint64_t *, size_t);
int cuMemFree_v2(uint64_t);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

#define ROUNDS 50000
#define LAUNCHES 5000000

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int count, char **arguments) {
  void *context;
  uint64_t block;
  if (count < 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
  if (count > 2 && cuMemAlloc_v2(&block, (size_t)8 << 30) != 2) return 2;
  if (strcmp(arguments[1], "launch") == 0) {
    double first = now();
    for (int round = 0; round < LAUNCHES; round++)
      if (cuLaunchKernel(&block, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL)) return 5;
    printf("%f\n", (now() - first) / LAUNCHES);
    return 0;
  }
  for (int live = atoi(arguments[1]); live > 0; live--)
    if (cuMemAlloc_v2(&block, 4096)) return 3;
  double began = now();
  for (int round = 0; round < ROUNDS; round++)
    if (cuMemAlloc_v2(&block, 4096) || cuMemFree_v2(block)) return 4;
  printf("%f\n", (now() - began) / ROUNDS);
  return 0;
}
