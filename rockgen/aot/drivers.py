"""How C spells each vendor's driver. The generated code calls the small functions here, which both vendors have."""

from __future__ import annotations

from typing import NamedTuple


class Driver(NamedTuple):
    include: str
    status: str
    success: str
    invalid: str
    module: str
    function: str
    stream: str
    context: str
    """What must be current in the calling thread."""
    helpers: dict[str, str]
    """By name, so that a source holds only those that it calls."""


CUDA = Driver(
    include="""#include <cuda.h>
#if CUDA_VERSION < 12000
#error "These kernels need the headers of CUDA 12 or later"
#endif""",
    status="CUresult",
    success="CUDA_SUCCESS",
    invalid="CUDA_ERROR_INVALID_VALUE",
    module="CUmodule",
    function="CUfunction",
    stream="CUstream",
    context="context",
    helpers={
        "loadModule": """static CUresult loadModule(CUmodule *module, const void *code) {
  return cuModuleLoadDataEx(module, code, 0, NULL, NULL);
}""",
        "unloadModule": "static CUresult unloadModule(CUmodule module) { return cuModuleUnload(module); }",
        "findKernel": """static CUresult findKernel(CUfunction *kernel, CUmodule module, const char *name, int shared) {
  const CUfunction_attribute limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  int allowed = 0;
  TRY(cuModuleGetFunction(kernel, module, name));
  TRY(cuFuncGetAttribute(&allowed, limit, *kernel));
  return shared > allowed ? cuFuncSetAttribute(*kernel, limit, shared) : CUDA_SUCCESS;
}""",
        "uploadBytes": """static CUresult uploadBytes(void **copy, const void *data, size_t bytes) {
  CUdeviceptr address = 0;
  TRY(cuMemAlloc(&address, bytes));
  *copy = (void *)(uintptr_t)address;
  TRY(cuMemcpyAsync(address, (uintptr_t)data, bytes, NULL));
  return cuStreamSynchronize(NULL);
}""",
        "freeBytes": "static CUresult freeBytes(void *address) { return cuMemFree((uintptr_t)address); }",
        "copyBytes": """static CUresult copyBytes(uint64_t to, uint64_t from, size_t bytes, CUstream stream) {
  return to == from ? CUDA_SUCCESS : cuMemcpyAsync(to, from, bytes, stream);
}""",
        "encodeMap": """/* Elements out of bounds read as zero. */
static CUresult encodeMap(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, uint64_t address,
                          const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                          CUtensorMapSwizzle swizzle) {
  static const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  return cuTensorMapEncodeTiled(map, type, rank, (void *)(uintptr_t)address, sizes, strides, box, steps,
                                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}""",
        "launchKernel": """/* An early kernel may start before the previous one ends, and waits for it by itself. */
static CUresult launchKernel(CUfunction kernel, const unsigned *grid, const unsigned *block, unsigned shared,
                             int early, void **parameters, CUstream stream) {
  CUlaunchAttribute overlap;
  CUlaunchConfig config = {grid[0], grid[1], grid[2], block[0], block[1], block[2], shared, stream, NULL, 0};
  if (early) {
    memset(&overlap, 0, sizeof overlap);
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    config.attrs = &overlap;
    config.numAttrs = 1;
  }
  return cuLaunchKernelEx(&config, kernel, parameters, NULL);
}""",
    },
)

HIP = Driver(
    include="""#if !defined(__HIP_PLATFORM_AMD__) && !defined(__HIP_PLATFORM_NVIDIA__)
#define __HIP_PLATFORM_AMD__
#endif
#include <hip/hip_runtime_api.h>""",
    status="hipError_t",
    success="hipSuccess",
    invalid="hipErrorInvalidValue",
    module="hipModule_t",
    function="hipFunction_t",
    stream="hipStream_t",
    context="device",
    helpers={
        "loadModule": """static hipError_t loadModule(hipModule_t *module, const void *code) {
  return hipModuleLoadData(module, code);
}""",
        "unloadModule": "static hipError_t unloadModule(hipModule_t module) { return hipModuleUnload(module); }",
        "findKernel": """static hipError_t findKernel(hipFunction_t *kernel, hipModule_t module, const char *name) {
  return hipModuleGetFunction(kernel, module, name);
}""",
        "uploadBytes": """static hipError_t uploadBytes(void **copy, const void *data, size_t bytes) {
  TRY(hipMalloc(copy, bytes));
  TRY(hipMemcpyAsync(*copy, data, bytes, hipMemcpyHostToDevice, NULL));
  return hipStreamSynchronize(NULL);
}""",
        "freeBytes": "static hipError_t freeBytes(void *address) { return hipFree(address); }",
        "copyBytes": """static hipError_t copyBytes(uint64_t to, uint64_t from, size_t bytes, hipStream_t stream) {
  if (to == from) return hipSuccess;
  return hipMemcpyAsync((void *)(uintptr_t)to, (void *)(uintptr_t)from, bytes, hipMemcpyDeviceToDevice, stream);
}""",
        "launchKernel": """static hipError_t launchKernel(hipFunction_t kernel, const unsigned *grid,
                               const unsigned *block, unsigned shared, void *parameters, size_t bytes,
                               hipStream_t stream) {
  void *extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, parameters, HIP_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                   HIP_LAUNCH_PARAM_END};
  return hipModuleLaunchKernel(kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared, stream, NULL,
                               extra);
}""",
    },
)

DRIVERS = {"nvidia": CUDA, "amd": HIP}
