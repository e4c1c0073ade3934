/* A libamdhip64 that hands each call to Python. It is compiled against HIP's header, so its signatures are HIP's. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdint.h>
#include <string.h>

typedef uint64_t u64;
int (*hook)(const char *name, const u64 *arguments, int count);
#define FORWARD(...) const u64 all[] = {__VA_ARGS__}; return hook(__func__, all, sizeof all / sizeof *all)

const u64 header_values[] = {(u64)HIP_LAUNCH_PARAM_BUFFER_POINTER, (u64)HIP_LAUNCH_PARAM_BUFFER_SIZE,
                             (u64)HIP_LAUNCH_PARAM_END, hipStreamNonBlocking, hipEventDisableTiming,
                             hipStreamCaptureModeRelaxed, hipErrorOutOfMemory, (u64)hipStreamPerThread,
                             hipMemcpyHostToDevice, hipMemcpyDefault, sizeof(hipDeviceProp_t)};
static int current;
int capturing; /* The number of the capture under way, if any. */
hipError_t last_error;
hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
#define NOT_IN_CAPTURE if (capturing && capture_mode != hipStreamCaptureModeRelaxed) return hipErrorStreamCaptureUnsupported

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  hipStreamCaptureMode previous = capture_mode;
  capture_mode = *mode, *mode = previous;
  return hipSuccess;
}

hipError_t hipRuntimeGetVersion(int *version) { *version = 60443482; return hipSuccess; }
hipError_t hipGetDevice(int *id) { *id = current; return hipSuccess; }
hipError_t hipSetDevice(int id) { current = id; return hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int id) {
  if (id > 3) return hipErrorInvalidDevice;
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "Fake Instinct");
  strcpy(properties->gcnArchName, id == 2 ? "gfx90a:sramecc+:xnack-" : "gfx942:sramecc+:xnack-");
  properties->multiProcessorCount = 80;
  properties->clockRate = 2100000;
  properties->warpSize = id == 3 ? 32 : 64;
  properties->totalGlobalMem = 64 << 20;
  return hipSuccess;
}

/* GPU 2 answers as an older HIP does. */
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int id) {
  if (id == 2 || attribute != hipDeviceAttributeNumberOfXccs) return last_error = hipErrorInvalidValue;
  *value = 4;
  return hipSuccess;
}

hipError_t hipGetLastError(void) {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

const char *hipGetErrorName(hipError_t error) {
  return error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "hipErrorUnknown";
}

hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id) {
  *status = capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  if (capturing) *id = capturing;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void **parameters, void **extra) {
  if (parameters || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
      extra[4] != HIP_LAUNCH_PARAM_END)
    return hipErrorInvalidValue;
  FORWARD((u64)f, gx, gy, gz, bx, by, bz, shared, (u64)extra[1], *(size_t *)extra[3], current, (u64)stream);
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) { NOT_IN_CAPTURE; FORWARD((u64)module, (u64)image); }
hipError_t hipModuleGetFunction(hipFunction_t *f, hipModule_t module, const char *name) {
  FORWARD((u64)f, (u64)module, (u64)name);
}
hipError_t hipMalloc(void **result, size_t size) { NOT_IN_CAPTURE; FORWARD((u64)result, size); }
hipError_t hipFree(void *address) { NOT_IN_CAPTURE; FORWARD((u64)address); }
hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind, hipStream_t stream) {
  FORWARD((u64)to, (u64)from, size, (u64)stream);
}
hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) { FORWARD((u64)stream); }
hipError_t hipStreamDestroy(hipStream_t stream) { FORWARD((u64)stream); }
hipError_t hipStreamSynchronize(hipStream_t stream) { FORWARD((u64)stream); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) { FORWARD((u64)event, (u64)stream); }
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) { FORWARD((u64)event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { FORWARD((u64)event, (u64)stream); }
hipError_t hipEventDestroy(hipEvent_t event) { FORWARD((u64)event); }
