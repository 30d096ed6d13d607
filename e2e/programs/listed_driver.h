#pragma once

#define MOST_LOOK_UPS 4096

struct Variant {
  const char *family;
  int since, is_per_thread;
  const char *symbol;
  void *exported, *private_entry;
};

struct LookUp {
  const char *name;
  int version;
  unsigned long flags;
  const char *caller;
};

/* Ends with a null family. */
extern const struct Variant variants[];
extern struct LookUp look_ups[MOST_LOOK_UPS];
extern int look_up_count, hands_out_private_entries;

const struct Variant *listed(const char *name, int version, unsigned long flags);
