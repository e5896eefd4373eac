// Programmatic dependent launch: a kernel starts while the one before it on the stream, its primary, still runs. That
// hides the launch and whatever needs no result of the primary. CUDA graphs keep the overlap.
//
// Until await_primary() returns, any number of earlier kernels may be running, since the primary may itself be waiting.
// So before it a kernel writes no global memory: torch may have given an output's memory to a tensor that an earlier
// kernel still reads. Nor does it read what an earlier kernel may write. A prefetch to L2 is always safe. Every thread
// waits before it exits, or the next kernel could overtake the primary. scan/follower.cuh has the one exception to
// these rules.
#pragma once

#include <atomic>

#include "device/ptx.cuh"

namespace mamba3 {

// Lets the next kernel start, if it is a dependent launch, once every block has called this or has exited.
// In a run of small kernels that all call it at once, each finds the SMs full of waiting blocks, and the run takes up
// to half as long again. Called after await_primary(), it lets one kernel wait at a time.
MAMBA3_DEVICE void start_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until all earlier kernels have ended and their writes are visible. The compiler may move a load through a
// `const __restrict__` pointer or __ldg above it.
MAMBA3_DEVICE void await_primary() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Whether the kernel's code for this device was compiled for sm_90 or later. The device's own generation does not
// tell, since the driver may have compiled the PTX for sm_80, which has no wait.
template <auto Kernel>
cudaError_t has_await(bool& found) {
  static std::atomic<uint64_t> asked, has;  // a bit a device; any past the 64th asks every time
  int device;
  cudaError_t error = cudaGetDevice(&device);
  if (error != cudaSuccess) return error;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (asked & bit) return found = has & bit, cudaSuccess;
  cudaFuncAttributes attributes;
  error = cudaFuncGetAttributes(&attributes, Kernel);
  if (error != cudaSuccess) return error;
  found = attributes.ptxVersion >= 90;
  has |= found ? bit : 0, asked |= bit;
  return cudaSuccess;
}

// Has an SM that runs the kernel give all that it can to shared memory. The driver would pick what this kernel's own
// blocks need, and a successor's block that needs more must wait until the SM is empty.
template <auto Kernel>
cudaError_t leave_shared_for_dependents() {
  static std::atomic<uint64_t> done;  // a bit a device; any past the 64th asks every time
  int device;
  cudaError_t error = cudaGetDevice(&device);
  if (error != cudaSuccess) return error;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (done & bit) return cudaSuccess;
  error = cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  if (error == cudaSuccess) done |= bit;
  return error;
}

// `launch` for a kernel that calls await_primary(). Before sm_90 it is an ordinary launch.
template <auto Kernel, class... Parameters>
cudaError_t launch_dependent(int64_t blocks, int threads, int shared_bytes, cudaStream_t stream,
                             const Parameters&... parameters) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Parameters...)>);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  bool overlaps;
  const cudaError_t error = has_await<Kernel>(overlaps);
  if (error != cudaSuccess) return error;
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(static_cast<unsigned>(blocks)), dim3(threads), size_t(shared_bytes), stream, &attribute, overlaps};
  void* pointers[] = {const_cast<Parameters*>(&parameters)...};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(Kernel), pointers);
}

}  // namespace mamba3
