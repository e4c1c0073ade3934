/* The fake drivers of test/runtime, with the calls that only embedded programs make. */
#ifdef FAKE_CUDA
#include "../runtime/fake_cuda.c"
CUresult cuModuleUnload(CUmodule module) { FORWARD((u64)module); }
CUresult cuMemFree(CUdeviceptr address) { FORWARD(address); }
#else
#include "../runtime/fake_hip.c"
hipError_t hipModuleUnload(hipModule_t module) { FORWARD((u64)module); }
#endif
