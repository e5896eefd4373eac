#include "device/sm90/warpgroups.cuh"
#include "device/sm90/warpgroups.h"

namespace mamba3::warpgroups {
namespace {

// The runtime reports sm_90 and sm_90a as one version, so this kernel's limit on its threads tells them apart.
#ifdef MAMBA3_WARPGROUPS
__global__ void __launch_bounds__(kSize) marker_kernel() {}
#else
__global__ void __launch_bounds__(kSize / 2) marker_kernel() {}
#endif

}  // namespace

bool compiled_for(int device) {
  thread_local int asked = -1;
  thread_local bool answer;
  if (asked != device) {
    cudaFuncAttributes attributes;
    if (cudaFuncGetAttributes(&attributes, marker_kernel) != cudaSuccess) return false;  // the launch will say why
    asked = device, answer = attributes.maxThreadsPerBlock == kSize;
  }
  return answer;
}

}  // namespace mamba3::warpgroups
