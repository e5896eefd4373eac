// kernel-src/device/launch.cuh for the emulator.
#pragma once

#include <cuda_runtime_api.h>

namespace mamba3 {

template <auto Kernel, int Bytes>
cudaError_t allow_shared() {
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes, cudaStream_t,
                   const Parameters&... parameters) {
  emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(parameters...); });
  return cudaSuccess;
}

}  // namespace mamba3
