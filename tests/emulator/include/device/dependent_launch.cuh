// kernel-src/device/dependent_launch.cuh for the emulator, which runs one kernel at a time.
#pragma once

#include "device/launch.cuh"

#define __maxnreg__(count)

namespace mamba3 {

inline void start_dependents() {}
inline void await_primary() {}

template <auto Kernel>
cudaError_t leave_shared_for_dependents() {
  return cudaSuccess;
}

template <auto Kernel, class... Parameters>
cudaError_t launch_dependent(int64_t blocks, int threads, int shared_bytes, cudaStream_t stream,
                             const Parameters&... parameters) {
  return launch(Kernel, blocks, threads, shared_bytes, stream, parameters...);
}

}  // namespace mamba3
