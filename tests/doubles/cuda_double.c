// A libcuda.so.1 with no GPU behind it, for cuda-bindings, IREE's CUDA driver and hip_on_cuda.c.
//
// It is built against NVIDIA's cuda.h. Its one device runs f32 matmuls on the host, in a simulated 20 us.
// Code for sm_90a takes half of that, and so does a workgroup of two warps.
//
//   DOUBLE_CUDA     the driver's version, as 1000 * major + 10 * minor
//   DOUBLE_SM       the compute capability, 86 or 90
//   DOUBLE_AT_ONCE  if set, a whole model's kernels take no time by the host's clock
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <unistd.h>

#include "host_matmul.h"

enum { MOST_PARAMETERS = 64 };

struct CUevent_st { double time_us; };
struct CUmod_st { int time_us, sleeps; char *ptx; };
struct CUfunc_st { char name[256]; int shared_bytes, count, sizes[MOST_PARAMETERS]; struct CUmod_st module; };

static double clock_us;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
// The CUDA programming guide's limits for each compute capability.
static int most_shared_bytes(void) { return (setting("DOUBLE_SM", 90) == 86 ? 99 : 227) << 10; }

CUresult cuDriverGetVersion(int *out) { *out = setting("DOUBLE_CUDA", 13000); return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **out) {
  *out = error == CUDA_ERROR_NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
         : error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                             : "CUDA_ERROR_INVALID_VALUE";
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char **out) { return cuGetErrorName(error, out); }
CUresult cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && *visible != '0' ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int *out) { *out = 1; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *out, int ordinal) { *out = ordinal; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *out, int size, CUdevice device) { strncpy(out, "CUDA Double", size); return CUDA_SUCCESS; }
CUresult cuDeviceGetUuid(CUuuid *out, CUdevice device) { memset(out, 1, sizeof *out); return CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *out, CUdevice device) { *out = 80ul << 30; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
#define ANSWER(name, value) case CU_DEVICE_ATTRIBUTE_##name: *out = value; break;
  switch (attribute) {
    ANSWER(COMPUTE_CAPABILITY_MAJOR, setting("DOUBLE_SM", 90) / 10)
    ANSWER(COMPUTE_CAPABILITY_MINOR, setting("DOUBLE_SM", 90) % 10)
    ANSWER(MULTIPROCESSOR_COUNT, 132) ANSWER(L2_CACHE_SIZE, 50 << 20) ANSWER(WARP_SIZE, 32)
    ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10) ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, most_shared_bytes())
    ANSWER(MAX_THREADS_PER_BLOCK, 1024) ANSWER(MAX_BLOCK_DIM_X, 1024) ANSWER(MAX_BLOCK_DIM_Y, 1024)
    ANSWER(MAX_BLOCK_DIM_Z, 64) ANSWER(MAX_GRID_DIM_X, 0x7fffffff) ANSWER(MAX_GRID_DIM_Y, 0xffff)
    ANSWER(MAX_GRID_DIM_Z, 0xffff) ANSWER(CONCURRENT_MANAGED_ACCESS, 1)
    default: *out = 0;
  }
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { *out = (CUcontext)&clock_us; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *out) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream *out, unsigned flags) { *out = malloc(1); return CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream s) { free(s); return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream s) { return CUDA_SUCCESS; }
CUresult cuLaunchHostFunc(CUstream s, CUhostFn function, void *data) { function(data); return CUDA_SUCCESS; }

// As CUDA does, this refuses to free what is not allocated.
long allocation_count, allocated_bytes, refused_frees;  // Tests read these totals.
static void *allocations;
static pthread_mutex_t allocating = PTHREAD_MUTEX_INITIALIZER;
static int by_address(const void *a, const void *b) { return (a > b) - (a < b); }

CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
  if (!(*out = (CUdeviceptr)calloc(1, size))) return CUDA_ERROR_OUT_OF_MEMORY;
  pthread_mutex_lock(&allocating);
  tsearch((void *)*out, &allocations, by_address);
  allocation_count++;
  allocated_bytes += size;
  pthread_mutex_unlock(&allocating);
  return CUDA_SUCCESS;
}
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags) { return cuMemAlloc(out, size); }
CUresult cuMemAllocHost(void **out, size_t size) { return cuMemAlloc((CUdeviceptr *)out, size); }
CUresult cuMemHostAlloc(void **out, size_t size, unsigned flags) { return cuMemAllocHost(out, size); }
CUresult cuMemFree(CUdeviceptr address) {
  pthread_mutex_lock(&allocating);
  void *found = tdelete((void *)address, &allocations, by_address);
  refused_frees += !found;
  pthread_mutex_unlock(&allocating);
  if (found) free((void *)address);
  return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemFreeHost(void *address) { return cuMemFree((CUdeviceptr)address); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr *out, void *address, unsigned flags) {
  *out = (CUdeviceptr)address;
  return CUDA_SUCCESS;
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream s) {
  size_t end = size < 1 << 21 ? size : 4096;  // A flush touches only its ends, to keep the tests quick.
  memset((char *)to, byte, end);
  memset((char *)to + size - end, byte, end);
  clock_us += size < 1 << 21 ? 0 : 1000;
  return CUDA_SUCCESS;
}
static CUresult fill(CUdeviceptr to, unsigned value, size_t width, size_t count) {
  for (size_t index = 0; index < count; index++) memcpy((char *)to + index * width, &value, width);
  return CUDA_SUCCESS;
}
CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t n, CUstream s) { return fill(to, value, 2, n); }
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t n, CUstream s) { return fill(to, value, 4, n); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) {
  memmove((void *)to, (void *)from, size);
  return CUDA_SUCCESS;
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s) { return cuMemcpyAsync(to, from, n, s); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t n, CUstream s) { return cuMemcpyAsync(to, (CUdeviceptr)from, n, s); }
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t n, CUstream s) { return cuMemcpyAsync((CUdeviceptr)to, from, n, s); }

CUresult cuEventCreate(CUevent *out, unsigned flags) {
  if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)) return CUDA_ERROR_INVALID_VALUE;
  *out = calloc(1, sizeof **out);
  return CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { free(event); return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream s) { event->time_us = clock_us; return CUDA_SUCCESS; }
CUresult cuEventElapsedTime(float *out, CUevent start, CUevent end) {
  *out = (end->time_us - start->time_us) / 1000;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
  int is_elf = !memcmp(image, ELFMAG, SELFMAG);
  if (is_elf ? ((Elf64_Ehdr *)image)->e_machine != EM_CUDA : !strstr(image, ".target sm_")) return CUDA_ERROR_INVALID_IMAGE;
  size_t size = is_elf ? ((Elf64_Ehdr *)image)->e_shoff : strlen(image);
  *out = malloc(sizeof **out);
  (*out)->time_us = 20 >> !!memmem(image, size, "sm_90a", 6);
  (*out)->sleeps = 0;
  (*out)->ptx = strdup(is_elf ? "" : image);
  return CUDA_SUCCESS;
}
CUresult cuModuleLoadDataEx(CUmodule *out, const void *image, unsigned count, CUjit_option *options, void **values) {
  CUresult status = cuModuleLoadData(out, image);
  if (!status) (*out)->sleeps = 1;  // Only IREE's runtime calls this, and whole models are timed by the host's clock.
  return status;
}
CUresult cuModuleUnload(CUmodule module) { free(module->ptx); free(module); return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  *out = calloc(1, sizeof **out);
  snprintf((*out)->name, sizeof (*out)->name, "%s", name);
  (*out)->shared_bytes = 48 << 10;
  (*out)->module = *module;
  char head[300];
  snprintf(head, sizeof head, ".entry %s(", name);
  const char *at = strstr(module->ptx, head), *end = at ? strchr(at, ')') : NULL;
  while (at && (at = strstr(at + 1, ".param .")) && at < end && (*out)->count < MOST_PARAMETERS)
    (*out)->sizes[(*out)->count++] = atoi(at + strlen(".param .u")) / 8;
  return CUDA_SUCCESS;
}
CUresult cuFuncGetParamInfo(CUfunction f, size_t index, size_t *offset, size_t *size) {
  if (index >= f->count) return CUDA_ERROR_INVALID_VALUE;
  *size = f->sizes[index];
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  if (value > most_shared_bytes()) return CUDA_ERROR_INVALID_VALUE;
  f->shared_bytes = value;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream s, void **arguments, void **extra) {
  int time_us = f->module.time_us >> (bx * by * bz == 64);
  clock_us += time_us;
  // A busy machine wakes a process several milliseconds late, which must not decide a race.
  if (f->module.sleeps && !getenv("DOUBLE_AT_ONCE")) usleep(4000 * time_us);
  return shared <= f->shared_bytes && multiply(f->name, arguments) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// A graph is a chain, which runs in the order that its nodes were added. It is also its own executable.
//
//   DOUBLE_REFUSE   the name of a function below that fails
struct CUgraphNode_st {
  CUgraphNodeType type;
  union { CUDA_KERNEL_NODE_PARAMS kernel; CUDA_MEMSET_NODE_PARAMS fill; CUDA_MEMCPY3D copy; };
  uint64_t values[MOST_PARAMETERS];
  CUgraphNode next;
};
struct CUgraph_st { CUgraphNode first, last; };
long graph_count, graph_launches, node_updates;  // Tests read these totals.

#define MAY_REFUSE if (getenv("DOUBLE_REFUSE") && strstr(__func__, getenv("DOUBLE_REFUSE"))) return CUDA_ERROR_INVALID_VALUE

CUresult cuGraphCreate(CUgraph *out, unsigned flags) { *out = calloc(1, sizeof **out); graph_count++; return CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { graph_count--; return CUDA_SUCCESS; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags) {
  MAY_REFUSE;
  *out = (CUgraphExec)graph;
  return CUDA_SUCCESS;
}
static CUresult append(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count, CUgraphNodeType type) {
  if (graph->last && !(count == 1 && *after == graph->last)) return CUDA_ERROR_INVALID_VALUE;
  *out = calloc(1, sizeof **out);
  (*out)->type = type;
  graph->last = *(graph->last ? &graph->last->next : &graph->first) = *out;
  return CUDA_SUCCESS;
}
static CUresult set_kernel(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *own) {
  node->kernel = *own;
  for (int at = 0; at < own->func->count; at++) memcpy(&node->values[at], own->kernelParams[at], own->func->sizes[at]);
  return CUDA_SUCCESS;
}
CUresult cuGraphAddKernelNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_KERNEL_NODE_PARAMS *own) {
  return append(out, graph, after, count, CU_GRAPH_NODE_TYPE_KERNEL) ?: set_kernel(*out, own);
}
CUresult cuGraphAddMemsetNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_MEMSET_NODE_PARAMS *own, CUcontext c) {
  return append(out, graph, after, count, CU_GRAPH_NODE_TYPE_MEMSET) ?: ((*out)->fill = *own, CUDA_SUCCESS);
}
CUresult cuGraphAddMemcpyNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_MEMCPY3D *own, CUcontext c) {
  return append(out, graph, after, count, CU_GRAPH_NODE_TYPE_MEMCPY) ?: ((*out)->copy = *own, CUDA_SUCCESS);
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *own) {
  MAY_REFUSE;
  node_updates++;
  return set_kernel(node, own);
}
CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec graph, CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *own, CUcontext c) {
  node_updates++;
  node->fill = *own;
  return CUDA_SUCCESS;
}
CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec graph, CUgraphNode node, const CUDA_MEMCPY3D *own, CUcontext c) {
  node_updates++;
  node->copy = *own;
  return CUDA_SUCCESS;
}
static CUresult run_node(CUgraphNode node, CUstream s) {
  if (node->type == CU_GRAPH_NODE_TYPE_MEMSET) return fill(node->fill.dst, node->fill.value, node->fill.elementSize, node->fill.width);
  if (node->type == CU_GRAPH_NODE_TYPE_MEMCPY) return cuMemcpyAsync(node->copy.dstDevice, node->copy.srcDevice, node->copy.WidthInBytes, s);
  void *arguments[MOST_PARAMETERS];
  for (int at = 0; at < MOST_PARAMETERS; at++) arguments[at] = &node->values[at];
  CUDA_KERNEL_NODE_PARAMS *k = &node->kernel;
  return cuLaunchKernel(k->func, k->gridDimX, k->gridDimY, k->gridDimZ, k->blockDimX, k->blockDimY, k->blockDimZ, k->sharedMemBytes, s, arguments, NULL);
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream s) {
  MAY_REFUSE;
  graph_launches++;
  CUresult status = CUDA_SUCCESS;
  for (CUgraphNode node = ((CUgraph)graph)->first; node && !status; node = node->next) status = run_node(node, s);
  return status;
}

static CUresult succeed(void) { return CUDA_SUCCESS; }

// The header gives some functions a suffix. Those that are not above have nothing to do here.
CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
  char suffixed[128];
  snprintf(suffixed, sizeof suffixed, "%s_v2", name);
  void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *out = dlsym(self, name) ?: dlsym(self, suffixed) ?: (void *)succeed;
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}
// IREE calls the one of CUDA 11.
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags) {
  return cuGetProcAddress_v2(name, out, version, flags, NULL);
}
