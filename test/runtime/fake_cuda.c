/* A libcuda that hands each call to Python. It is compiled against cuda.h, so its signatures are the driver's. */
#include <cuda.h>
#include <stdint.h>
#include <string.h>

typedef uint64_t u64;
int (*hook)(const char *name, const u64 *arguments, int count);
#define FORWARD(...) const u64 all[] = {__VA_ARGS__}; return hook(__func__, all, sizeof all / sizeof *all)

static CUcontext current;
static int shared_limit = 48 * 1024;
static CUstreamCaptureMode capture_mode;

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 13000; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDeviceGetName(char *name, int length, CUdevice device) { strcpy(name, "Fake Hopper"); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 - device
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? (device ? 163 : 227) << 10
           : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT   ? 132 : 0;
  return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = (CUcontext)(100L + device); return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = (long)current - 100; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction f) { *value = shared_limit; return 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) shared_limit = value;
  return 0;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CUstreamCaptureMode previous = capture_mode;
  capture_mode = *mode, *mode = previous;
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **parameters, void **extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (extra || c->sharedMemBytes > shared_limit || capture_mode) return CUDA_ERROR_INVALID_VALUE;
  int early = c->numAttrs == 1 && c->attrs[0].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
              c->attrs[0].value.programmaticStreamSerializationAllowed;
  FORWARD((u64)f, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes,
          (u64)parameters, early, (u64)c->hStream);
}

/* The map holds its own arguments, for the test to read back. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const u64 fields[16] = {type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32, swizzle == CU_TENSOR_MAP_SWIZZLE_128B, rank,
                          (u64)address, sizes[0], sizes[1], strides[0], box[0], box[1], steps[0], steps[1]};
  memcpy(map, fields, sizeof fields);
  FORWARD((u64)address);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
  if (strstr(image, ".entry") == NULL) {
    for (unsigned i = 0; i < count; i++)
      if (options[i] == CU_JIT_ERROR_LOG_BUFFER) strcpy(values[i], "ptxas: no entry");
    return CUDA_ERROR_INVALID_PTX;
  }
  FORWARD((u64)module, (u64)image);
}
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) { FORWARD((u64)f, (u64)module, (u64)name); }
CUresult cuMemAlloc(CUdeviceptr *result, size_t size) { FORWARD((u64)result, size); }
CUresult cuMemAllocAsync(CUdeviceptr *result, size_t size, CUstream stream) { FORWARD((u64)result, size, (u64)stream); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { FORWARD(address, (u64)stream); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) { FORWARD(to, from, size, (u64)stream); }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { FORWARD((u64)stream); }
CUresult cuStreamDestroy(CUstream stream) { FORWARD((u64)stream); }
CUresult cuStreamSynchronize(CUstream stream) { FORWARD((u64)stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { FORWARD((u64)event, (u64)stream); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { FORWARD((u64)event); }
CUresult cuEventRecord(CUevent event, CUstream stream) { FORWARD((u64)event, (u64)stream); }
CUresult cuEventDestroy(CUevent event) { FORWARD((u64)event); }

#define ENTRY(f) {#f, f}
CUresult cuGetProcAddress(const char *name, void **result, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  const struct { const char *name; void *function; } entries[] = {
      ENTRY(cuInit), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName), ENTRY(cuDeviceGetAttribute),
      ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuCtxGetCurrent), ENTRY(cuCtxSetCurrent), ENTRY(cuCtxGetDevice),
      ENTRY(cuFuncGetAttribute), ENTRY(cuFuncSetAttribute), ENTRY(cuThreadExchangeStreamCaptureMode),
      ENTRY(cuLaunchKernelEx), ENTRY(cuTensorMapEncodeTiled), ENTRY(cuModuleLoadDataEx), ENTRY(cuModuleGetFunction),
      ENTRY(cuMemAlloc), ENTRY(cuMemAllocAsync), ENTRY(cuMemFreeAsync), ENTRY(cuMemcpyAsync), ENTRY(cuStreamCreate),
      ENTRY(cuStreamDestroy), ENTRY(cuStreamSynchronize), ENTRY(cuStreamWaitEvent), ENTRY(cuEventCreate),
      ENTRY(cuEventRecord), ENTRY(cuEventDestroy)};
  *result = NULL;
  for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
    if (strcmp(entries[i].name, name) == 0) *result = entries[i].function;
  return 0;
}
