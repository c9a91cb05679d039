// A libamdhip64.so with no GPU behind it, for hip-python and for IREE's HIP driver.
//
// Its clock is simulated. A kernel takes 20 us plus 1 us for each 4 threads of a workgroup, and writes 16 bytes to
// its last buffer. Everything else is set through the environment:
//
//   DOUBLE_LOG      a file that gets a line for each call
//   DOUBLE_DEVICES  "arch,product,slowness;..." HIP_VISIBLE_DEVICES picks among them
//   DOUBLE_DRIVER   the driver's version
//   DOUBLE_MEMORY   each device's bytes
//   DOUBLE_SHARED   the bytes of shared memory that a workgroup can have
//   DOUBLE_APU      if set, the devices share the host's memory
//   DOUBLE_PARTS    how many devices in a row are partitions of one chip, and so have one PCI address
//   DOUBLE_COMPUTE  if set, an f32 matmul gives its true results
//   DOUBLE_US       every kernel's time, in place of the formula
//   DOUBLE_ROWS     if set, a kernel with one dynamic size takes 20 us times the ratio between that and its threads
//   DOUBLE_DRIFT    how much slower each launch makes those after it
//   DOUBLE_CALLS    "call,n,action;..." the nth such call fails, or sleeps for `action` milliseconds
//   DOUBLE_KERNELS  "threads,fault;..." for workgroups of that size, or with a minus sign of any other:
//                   fault, late-fault (from the fifth launch), segv, hang, slow, wrong, overrun; under IREE's driver, model-wrong and model-slow
//   DOUBLE_ONLY     how the names of the kernels start that have those faults, and whose launches DOUBLE_LOSE counts
//   DOUBLE_LOSE     "device,launches,file" the device is gone for good after that many, and the file says so
//   DOUBLE_BROKEN   a device on which every launch fails
#define _GNU_SOURCE
#include <elf.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "hip_properties.h"
#include "host_matmul.h"

enum { OK = 0, INVALID = 1, OUT_OF_MEMORY = 2, INVALID_CONFIGURATION = 9, NO_DEVICE = 100, LAUNCH_FAILURE = 719 };
enum { FLUSH_US = 50, MOST_BLOCKS = 4096 };

typedef struct { char arch[64], product[64]; double slowness; int physical; } Device;
typedef struct { char *code; size_t size; } Module;
typedef struct { char name[256]; int buffers, constants; } Function;

static Device devices[16];
static int device_count = -1, current, under_iree, faulted;
static double clock_us;
static struct { char *start; size_t size; } blocks[MOST_BLOCKS];

static const char *setting(const char *name, const char *otherwise) { return getenv(name) ?: otherwise; }
static const char *next_entry(const char *list) { return (list = strchr(list, ';')) ? list + 1 : ""; }

static void note(const char *format, ...) {
  static int file;
  if (!getenv("DOUBLE_LOG")) return;
  if (!file) file = open(getenv("DOUBLE_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0644);
  char line[1024];
  int length = sprintf(line, "%d %d ", getpid(), devices[current].physical);
  va_list arguments;
  va_start(arguments, format);
  length += vsnprintf(line + length, sizeof line - length - 1, format, arguments);
  va_end(arguments);
  line[length++] = '\n';
  if (write(file, line, length) < 0) abort();
}

static void find_devices(void) {
  if (device_count >= 0) return;
  Device all[16];
  int count = 0;
  for (const char *entry = setting("DOUBLE_DEVICES", "gfx942,Double,1"); *entry; entry = next_entry(entry), count++) {
    sscanf(entry, "%63[^,],%63[^,],%lf", all[count].arch, all[count].product, &all[count].slowness);
    all[count].physical = count;
  }
  device_count = 0;
  char *visible = getenv("HIP_VISIBLE_DEVICES");
  if (!visible) memcpy(devices, all, (device_count = count) * sizeof *all);
  for (; visible && *visible; visible += *visible == ',') {
    long index = strtol(visible, &visible, 10);
    if (index < 0 || index >= count) break;  // HIP stops at the first one that does not exist.
    devices[device_count++] = all[index];
  }
}

static int is_lost(int launching) {
  static int launches;
  int device, after;
  char file[512];
  if (sscanf(setting("DOUBLE_LOSE", ""), "%d,%d,%511s", &device, &after, file) < 3) return 0;
  if (device != devices[current].physical) return 0;
  if (launching && ++launches > after) close(creat(file, 0644));
  return !access(file, F_OK);
}

static int injected(const char *call, int count) {
  for (const char *entry = setting("DOUBLE_CALLS", ""); *entry; entry = next_entry(entry)) {
    char name[64], action[16];
    int nth;
    sscanf(entry, "%63[^,],%d,%15[^;]", name, &nth, action);
    if (strcmp(name, call) || nth != count) continue;
    if (!strcmp(action, "fail")) return INVALID;
    usleep(1000 * atoi(action));
    clock_us += 1000.0 * atoi(action);
  }
  return OK;
}

#define ENTER                                                                 \
  static int count;                                                           \
  find_devices();                                                             \
  int status = faulted || is_lost(0) ? LAUNCH_FAILURE : injected(__func__, ++count); \
  if (status) return status

static int is_selected(const char *kernel) { return strstr(kernel, setting("DOUBLE_ONLY", "")) == kernel; }

static int has_fault(const char *kernel, unsigned threads, const char *fault) {
  if (!is_selected(kernel)) return 0;
  for (const char *entry = setting("DOUBLE_KERNELS", ""); *entry; entry = next_entry(entry)) {
    char name[16];
    int size;
    sscanf(entry, "%d,%15[^;]", &size, name);
    if (!strcmp(name, fault) && (size < 0 ? (int)threads != -size : (int)threads == size)) return 1;
  }
  return 0;
}

static int block_of(const char *address) {
  for (int i = 0; i < MOST_BLOCKS; i++)
    if (address >= blocks[i].start && address < blocks[i].start + blocks[i].size) return i;
  abort();
}

int hipGetDeviceCount(int *out) { find_devices(); *out = device_count; return device_count ? OK : NO_DEVICE; }
int hipDriverGetVersion(int *out) { *out = atoi(setting("DOUBLE_DRIVER", "70000000")); return OK; }
int hipSetDevice(int device) { current = device; ENTER; return OK; }
int hipRuntimeGetVersion(int *out) { *out = 70051831; return OK; }
int hipGetDevicePropertiesR0600(char *out, int device) {
  find_devices();
  int parts = atoi(setting("DOUBLE_PARTS", "1"));
  Properties found = {
      .memory = atoll(setting("DOUBLE_MEMORY", "68719476736")), .shared_bytes = atoi(setting("DOUBLE_SHARED", "65536")),
      .wave = 64, .threads = 1024, .grid = {INT32_MAX, UINT16_MAX, UINT16_MAX}, .units = 304 / parts,
      .integrated = !!getenv("DOUBLE_APU"), .bus = 0xe0 + devices[device].physical / parts, .l2_bytes = 4 << 20};
  sprintf(found.name, "%s", devices[device].product);
  sprintf(found.arch, "%s:sramecc+:xnack-", devices[device].arch);
  write_properties(out, &found);
  return OK;
}

int hipMalloc(void **out, size_t size) {
  ENTER;
  if (size > (size_t)atoll(setting("DOUBLE_MEMORY", "68719476736"))) return OUT_OF_MEMORY;
  int i = 0;
  while (!__sync_bool_compare_and_swap(&blocks[i].size, 0, size ?: 1)) i++;
  *out = blocks[i].start = calloc(1, size ?: 1);
  note("create buffer %zu", size);
  return OK;
}
int hipFree(void *address) {
  if (!address) return OK;
  int i = block_of(address);
  blocks[i].start = NULL;
  blocks[i].size = 0;
  free(address);
  note("destroy buffer");
  return OK;
}
int hipHostMalloc(void **out, size_t size, unsigned flags) { return hipMalloc(out, size); }
int hipHostFree(void *address) { return hipFree(address); }

int hipMemsetAsync(void *address, int byte, size_t size, void *stream) {
  ENTER;
  int flush = byte == 0 && size >= 1 << 21;
  size_t end = flush ? 4096 : size;  // A flush touches only its ends, to keep the tests quick.
  memset(address, byte, end);
  if (flush) memset((char *)address + size - end, byte, end), clock_us += FLUSH_US;
  note("%s %zu", flush ? "flush" : "fill", size);
  return OK;
}
static int copy(const char *kind, void *to, const void *from, size_t size) {
  memmove(to, from, size);
  note("%s %zu", kind, size);
  return OK;
}
int hipMemcpyDtoDAsync(void *to, void *from, size_t size, void *stream) { ENTER; return copy("copy", to, from, size); }
int hipMemcpyHtoDAsync(void *to, void *from, size_t size, void *stream) { ENTER; return copy("upload", to, from, size); }
int hipMemcpyDtoHAsync(void *to, void *from, size_t size, void *stream) { ENTER; return copy("download", to, from, size); }

int hipStreamCreateWithFlags(void **out, unsigned flags) { ENTER; *out = malloc(1); note("create stream"); return OK; }
int hipStreamDestroy(void *stream) { free(stream); note("destroy stream"); return OK; }
int hipStreamSynchronize(void *stream) { ENTER; note("synchronize"); return OK; }
int hipEventCreateWithFlags(double **out, unsigned flags) {
  ENTER;
  unsigned scope = flags & ~(hipEventBlockingSync | hipEventDisableTiming | hipEventInterprocess);
  if (scope && scope != hipEventDisableSystemFence && scope != hipEventReleaseToDevice && scope != hipEventReleaseToSystem)
    return INVALID;
  *out = calloc(1, sizeof **out);
  note(flags == hipEventDisableSystemFence ? "create event" : "create event with a fence or with no clock");
  return OK;
}
int hipEventDestroy(double *event) { free(event); note("destroy event"); return OK; }
int hipEventRecord(double *event, void *stream) { ENTER; *event = clock_us; note("record"); return OK; }
int hipEventElapsedTime(float *out, double *start, double *end) { ENTER; *out = (*end - *start) / 1000; return OK; }

int hipModuleLoadData(Module **out, const Elf64_Ehdr *image) {
  ENTER;
  if (memcmp(image->e_ident, ELFMAG, SELFMAG) || image->e_machine != EM_AMDGPU) return INVALID;
  size_t size = image->e_shoff + image->e_shnum * image->e_shentsize;
  *out = malloc(sizeof **out);
  **out = (Module){memcpy(malloc(size), image, size), size};
  note("create module");
  return OK;
}
int hipModuleUnload(Module *module) { free(module->code); free(module); note("destroy module"); return OK; }

static int occurrences(const char *start, const char *end, const char *word) {
  int count = 0;
  while ((start = memmem(start, end - start, word, strlen(word)))) start++, count++;
  return count;
}
// In the code object's metadata, a kernel's arguments stand before its symbol.
int hipModuleGetFunction(Function **out, Module *module, const char *name) {
  ENTER;
  char symbol[260];
  const char *end = memmem(module->code, module->size, symbol, sprintf(symbol, "%s.kd", name)), *start = end;
  if (!end) return INVALID;
  while (start > module->code && memcmp(start, ".args", 5)) start--;
  *out = malloc(sizeof **out);
  **out = (Function){"", occurrences(start, end, "global_buffer"), occurrences(start, end, "by_value")};
  strcpy((*out)->name, name);
  return OK;
}

int hipModuleLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                          unsigned bz, unsigned shared, void *stream, void **arguments, void **extra) {
  ENTER;
  if (is_lost(is_selected(function->name))) return LAUNCH_FAILURE;
  if (atoi(setting("DOUBLE_BROKEN", "-1")) == devices[current].physical) return LAUNCH_FAILURE;
  // HIP's own checks. It takes one more workgroup along y and z than it reports.
  if (gx > INT32_MAX || gy > UINT16_MAX + 1 || gz > UINT16_MAX + 1) return INVALID;
  if ((uint64_t)gx * bx > UINT32_MAX) return INVALID_CONFIGURATION;
  if (bx * by * bz > 1024 || shared > (unsigned)atoi(setting("DOUBLE_SHARED", "65536"))) return INVALID;
  char listed[512] = "";
  for (int i = 0; i < function->buffers + function->constants; i++) {
    if (i < function->buffers) block_of(*(char **)arguments[i]);
    sprintf(listed + strlen(listed), i < function->buffers ? " buffer" : " %u", *(uint32_t *)arguments[i]);
  }
  note("launch %s grid=%u,%u,%u block=%u,%u,%u shared=%u%s", function->name, gx, gy, gz, bx, by, bz, shared, listed);
  if (!function->buffers) return OK;

  unsigned threads = bx * by * bz;
  if (has_fault(function->name, threads, "segv")) raise(SIGSEGV);
  while (has_fault(function->name, threads, "hang")) pause();
  static int late_launches;
  faulted = has_fault(function->name, threads, "fault") || (has_fault(function->name, threads, "late-fault") && ++late_launches > 4);
  char *output = *(char **)arguments[function->buffers - 1];
  int wrong = has_fault(function->name, threads, "wrong") || (under_iree && has_fault(function->name, threads, "model-wrong"));
  int computed = getenv("DOUBLE_COMPUTE") && multiply(function->name, arguments);
  if (wrong || !computed) memset(output, wrong ? 0x44 : 0x3c, 16);
  if (has_fault(function->name, threads, "overrun")) blocks[block_of(output)].start[blocks[block_of(output)].size - 1] = 0;

  double time_us = getenv("DOUBLE_US") ? atof(getenv("DOUBLE_US")) : 20 + threads / 4.0;
  if (getenv("DOUBLE_ROWS") && function->constants) {
    double ratio = (double)*(uint32_t *)arguments[function->buffers] / threads;
    time_us = 20 * (ratio < 1 ? 1 / ratio : ratio);
  }
  if (has_fault(function->name, threads, "slow")) time_us *= 10;
  devices[current].slowness += atof(setting("DOUBLE_DRIFT", "0"));
  clock_us += time_us *= devices[current].slowness;
  // Whole models are timed by the host's clock, so their kernels sleep for long enough to stand out on a busy machine.
  if (under_iree) usleep(has_fault(function->name, threads, "model-slow") ? 80000 : 150 * time_us);
  return OK;
}

// What only IREE's driver calls.
int hipInit(unsigned flags) { find_devices(); under_iree = 1; return OK; }
int hipDeviceGet(int *out, int ordinal) { *out = ordinal; return OK; }
int hipDeviceGetName(char *out, int size, int device) { snprintf(out, size, "%s", devices[device].product); return OK; }
int hipDeviceGetUuid(char *out, int device) { memset(out, device + 1, 16); return OK; }
int hipDeviceGetAttribute(int *out, int attribute, int device) {
  enum { MEMORY_POOLS_SUPPORTED = 88 };
  *out = attribute == MEMORY_POOLS_SUPPORTED ? 0 : 65536;
  return OK;
}
int hipFuncGetAttribute(int *out, int attribute, void *function) { *out = attribute ? 0 : 1024; return OK; }
int hipDevicePrimaryCtxRetain(void **out, int device) { current = device; *out = devices + device; return OK; }
int hipCtxGetCurrent(void **out) { *out = devices + current; return OK; }
int hipEventCreate(double **out) { return hipEventCreateWithFlags(out, 0); }
int hipModuleLoadDataEx(Module **out, const void *image) { return hipModuleLoadData(out, image); }
int hipMallocManaged(void **out, size_t size) { return hipMalloc(out, size); }
int hipMallocAsync(void **out, size_t size) { return hipMalloc(out, size); }
int hipFreeAsync(void *address) { return hipFree(address); }
int hipHostGetDevicePointer(void **out, void *address) { *out = address; return OK; }
int hipMemcpy(void *to, const void *from, size_t size) { return copy("copy", to, from, size); }
int hipMemcpyAsync(void *to, const void *from, size_t size) { return copy("copy", to, from, size); }
int hipMemset(void *address, int byte, size_t size) { memset(address, byte, size); return OK; }
int hipMemsetD8Async(void *address, char byte, size_t size) { return hipMemset(address, byte, size); }
int hipMemsetD16Async(short *address, short value, size_t count) { while (count--) *address++ = value; return OK; }
int hipMemsetD32Async(int *address, int value, size_t count) { while (count--) *address++ = value; return OK; }
int hipLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return OK; }
const char *hipGetErrorName(int status) { return "hipErrorOfTheDouble"; }
const char *hipGetErrorString(int status) { return "an error of the double"; }

#define SUCCEEDS(name) int name() { return OK; }
SUCCEEDS(hipCtxPopCurrent) SUCCEEDS(hipCtxPushCurrent) SUCCEEDS(hipCtxSetCurrent) SUCCEEDS(hipDeviceCanAccessPeer)
SUCCEEDS(hipDeviceEnablePeerAccess) SUCCEEDS(hipDevicePrimaryCtxRelease) SUCCEEDS(hipEventQuery)
SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipFuncSetAttribute) SUCCEEDS(hipGetLastError) SUCCEEDS(hipHostRegister)
SUCCEEDS(hipHostUnregister) SUCCEEDS(hipMemPrefetchAsync) SUCCEEDS(hipStreamWaitEvent)

#define UNSUPPORTED(name) int name() { return INVALID; }
UNSUPPORTED(hipDrvGraphAddMemcpyNode) UNSUPPORTED(hipGetDeviceProperties) UNSUPPORTED(hipGraphAddEmptyNode)
UNSUPPORTED(hipGraphAddEventRecordNode) UNSUPPORTED(hipGraphAddKernelNode) UNSUPPORTED(hipGraphAddMemsetNode)
UNSUPPORTED(hipGraphCreate) UNSUPPORTED(hipGraphDestroy) UNSUPPORTED(hipGraphExecDestroy)
UNSUPPORTED(hipGraphInstantiate) UNSUPPORTED(hipGraphLaunch) UNSUPPORTED(hipLaunchKernel)
UNSUPPORTED(hipMallocFromPoolAsync) UNSUPPORTED(hipMemPoolCreate) UNSUPPORTED(hipMemPoolDestroy)
UNSUPPORTED(hipMemPoolGetAttribute) UNSUPPORTED(hipMemPoolSetAttribute) UNSUPPORTED(hipMemPoolTrimTo)
UNSUPPORTED(hipModuleGetGlobal)
