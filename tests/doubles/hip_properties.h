// Where the fields that specmgr reads lie in HIP's hipDeviceProp_tR0600.
#include <stddef.h>
#include <stdio.h>
#include <string.h>

static void write_properties(char *out, const char *name, const char *arch, size_t memory, int wave, int units,
                             int l2_bytes) {
  memset(out, 0, 1472);
  snprintf(out, 256, "%s", name);
  memcpy(out + 288, &memory, sizeof memory);
  memcpy(out + 308, &wave, sizeof wave);
  memcpy(out + 388, &units, sizeof units);
  memcpy(out + 616, &l2_bytes, sizeof l2_bytes);
  snprintf(out + 1160, 256, "%s", arch);
}
