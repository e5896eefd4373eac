// kernel-src/device/sm90/warpgroups.cuh for the emulator.
#pragma once

#include "device/ptx.cuh"

#define MAMBA3_WARPGROUPS

namespace mamba3::warpgroups {

constexpr int kSize = 128, kCount = 4;

inline int index() { return threadIdx.y; }

struct Barrier {
  int arrived, passed;
};

inline Barrier barriers[16];

inline void arrive(int name, int groups) {
  auto& barrier = barriers[name];
  if (++barrier.arrived == kSize * groups) barrier = {0, barrier.passed + 1};
}

inline void sync(int name, int groups) {
  const int before = barriers[name].passed;
  arrive(name, groups);
  emulator::await([&] { return barriers[name].passed != before; });
}

template <int>
void take_registers() {}

inline int multiprocessor() { return blockIdx.x; }
inline bool try_lock(int* lock) { return emulator::require(!*lock, "an earlier block kept its slot"), *lock = 1; }
inline void add_in_l2(float* address, float x) { *address += x; }
template <class Words>
void add_in_l2(Words* address, Words x) {
  for (size_t i = 0; i < sizeof x / 4; ++i) {
    uint32_t& sum = reinterpret_cast<uint32_t*>(address)[i];
    sum = Bf16::add(sum, reinterpret_cast<uint32_t*>(&x)[i]);
  }
}

inline const char* advance(const char* row, int position, int stride) { return row + int64_t{position} * stride; }

inline uint32_t load_bits(const char* address, bool wide) {
  return wide ? *reinterpret_cast<const uint32_t*>(address) : *reinterpret_cast<const uint16_t*>(address);
}

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int shared_bytes, cudaStream_t,
                   const Parameters&... parameters) {
  emulator::run_grid(blocks, kSize, shared_bytes, [&] { kernel(parameters...); }, kCount);
  return cudaSuccess;
}

}  // namespace mamba3::warpgroups
