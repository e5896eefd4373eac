// kernel-src/device/sm90/warpgroups.cuh for the emulator.
#pragma once

#include "device/ptx.cuh"

#define MAMBA3_WARPGROUPS

namespace mamba3::warpgroups {

constexpr int kSize = 128, kCount = 4;

inline int index() { return threadIdx.y; }

inline void sync(int name, int groups) {
  static struct {
    int arrived, passed;
  } barriers[16];
  auto& barrier = barriers[name];
  const int before = barrier.passed;
  if (++barrier.arrived == kSize * groups) barrier = {0, before + 1};
  emulator::await([&] { return barrier.passed != before; });
}

template <int>
void take_registers() {}

inline int multiprocessor() { return blockIdx.x; }
inline bool try_lock(int* lock) { return emulator::require(!*lock, "an earlier block kept its slot"), *lock = 1; }
inline void store_in_l2(uint4* address, uint4 x) { *address = x; }
inline uint4 load_from_l2(const uint4* address) { return *address; }

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int shared_bytes, cudaStream_t,
                   const Parameters&... parameters) {
  emulator::run_grid(blocks, kSize, shared_bytes, [&] { kernel(parameters...); }, kCount);
  return cudaSuccess;
}

}  // namespace mamba3::warpgroups
