// As much of CUDA C++ as the kernels use, for a host compiler. threads.cpp runs a block's threads as fibers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrL2CacheSize,
};

inline const char* cudaGetErrorString(cudaError_t) { return "none"; }

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

// The number of multiprocessors decides how a call is cut into segments, so tests choose it. With
// EMULATED_HOPPER set, the sweeps of scan/sm90 serve the calls that they would on that card.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int values[] = {std::atoi(std::getenv("EMULATED_PROCESSORS")), 228 * 1024,
                        std::getenv("EMULATED_HOPPER") ? 9 : 8, 16 * 1024};
  *value = values[attribute];
  return cudaSuccess;
}

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

using Words = uint32_t[8];

extern unsigned char shared[];
void run_grid(int64_t blocks, int threads, int shared_bytes, const std::function<void()>& kernel, int rows = 1);
// Lets the block's other warps run until `ready()` holds. All lanes of a warp call it.
void await(const std::function<bool()>& ready);
void require(bool holds, const char* otherwise);
// Waits for the warp's 32 lanes, and returns what each of them gave.
const Words* exchange(const uint32_t* given, int count);
// Shared memory holds NaN from the start of a copy until the thread that started it waits for it.
void start_copy(uint32_t target, const void* source, int bytes);
void finish_copies();
unsigned char* shared_at(uint32_t address, int bytes);

template <class To, class From>
To bits(From from) {
  To to;
  static_assert(sizeof to == sizeof from);
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Value>
Value shuffle(Value x, int lane) {
  const uint32_t word = bits<uint32_t>(x);
  const Words* lanes = exchange(&word, 1);
  return lane < 0 || lane > 31 ? x : bits<Value>(lanes[lane][0]);
}

}  // namespace emulator

void __syncthreads();
inline void __syncwarp() { emulator::exchange(nullptr, 0); }

template <class Value>
Value __shfl_sync(unsigned, Value x, int lane) {
  return emulator::shuffle(x, lane & 31);
}
template <class Value>
Value __shfl_xor_sync(unsigned, Value x, int mask) {
  return emulator::shuffle(x, threadIdx.x % 32 ^ mask);
}
template <class Value>
Value __shfl_up_sync(unsigned, Value x, int step) {
  return emulator::shuffle(x, int(threadIdx.x % 32) - step);
}
template <class Value>
Value __shfl_down_sync(unsigned, Value x, int step) {
  return emulator::shuffle(x, threadIdx.x % 32 + step);
}

inline int atomicAdd(int* counter, int step) { return (*counter += step) - step; }

using std::max;
using std::min;
inline float __uint_as_float(uint32_t x) { return emulator::bits<float>(x); }
inline uint32_t __float_as_uint(float x) { return emulator::bits<uint32_t>(x); }
#define __cosf cosf
#define __sinf sinf

inline void sincospif(float x, float* sin, float* cos) { *sin = std::sin(M_PI * x), *cos = std::cos(M_PI * x); }

inline int __float2int_rn(float x) { return x != x ? 0 : int(std::clamp(std::rint(double(x)), -0x1p31, 0x1p31 - 1)); }

inline long long __float2ll_rn(float x) { return x != x ? 0 : std::llrint(std::clamp(x, -0x1p62f, 0x1p62f)); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t both = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= uint32_t(both >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
