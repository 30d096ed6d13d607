/* A driver with every entry point that cudaTypedefs.h lists, none of which works. variants.h is
   made from that header, and has a line VARIANT(family, since, is_per_thread, symbol) for each. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "listed_driver.h"

int hands_out_private_entries;
struct LookUp look_ups[MOST_LOOK_UPS];
int look_up_count;

static int resolve(const char *name, void **out, int version, unsigned long flags, const void *caller);

static int answer(const char *family, void *first, void *second, long third, long fourth, const void *caller) {
  if (strcmp(family, "cuGetProcAddress") == 0) return resolve(first, second, (int)third, fourth, caller);
  if (strcmp(family, "cuDriverGetVersion") == 0) {
    *(int *)first = NEWEST;
    return 0;
  }
  return strcmp(family, "cuInit") == 0 ? 0 : 801;
}

#define DEFINE(family, symbol) \
  int symbol(void *a, void *b, long c, long d) { return answer(#family, a, b, c, d, __builtin_return_address(0)); }
#define VARIANT(family, since, is_per_thread, symbol) DEFINE(family, symbol) static DEFINE(family, private_##symbol)
#include "variants.h"
#undef VARIANT

#define VARIANT(family, since, is_per_thread, symbol) {#family, since, is_per_thread, #symbol, symbol, private_##symbol},
const struct Variant variants[] = {
#include "variants.h"
    {0}};

const struct Variant *listed(const char *name, int version, unsigned long flags) {
  const struct Variant *best = NULL;
  for (const struct Variant *it = variants; it->family; it++) {
    if (strcmp(it->family, name) != 0 || it->since > version || (it->is_per_thread && flags != 2)) continue;
    if (!best || it->since > best->since || (it->since == best->since && it->is_per_thread)) best = it;
  }
  return best;
}

static int resolve(const char *name, void **out, int version, unsigned long flags, const void *caller) {
  Dl_info from = {0};
  dladdr(caller, &from);
  if (look_up_count < MOST_LOOK_UPS) look_ups[look_up_count++] = (struct LookUp){strdup(name), version, flags, from.dli_fname};
  const struct Variant *best = listed(name, version, flags);
  *out = !best ? NULL : hands_out_private_entries ? best->private_entry : best->exported;
  return 0;
}
