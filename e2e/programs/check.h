/* The programs here say what went wrong on stderr, and exit with 1. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                  \
  do {                                                                    \
    if (!(condition)) {                                                   \
      fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
      exit(1);                                                            \
    }                                                                     \
  } while (0)

#define OK(call) CHECK((call) == 0)
#define REFUSED(call) CHECK((call) == CUDA_ERROR_OUT_OF_MEMORY)
#define MIB ((size_t)1 << 20)
