// kernel-src/device/ptx.cuh in plain C++, from each instruction's description in the PTX manual.
#pragma once

#include <cuda_runtime_api.h>

#define MAMBA3_DEVICE inline
#define MAMBA3_SELDOM(condition) (condition)

namespace mamba3 {

inline unsigned char* dynamic_shared() { return emulator::shared; }
inline uint32_t shared_address(const void* p) { return static_cast<const unsigned char*>(p) - emulator::shared; }
inline uint32_t load_shared(uint32_t address) { return *reinterpret_cast<uint32_t*>(emulator::shared_at(address, 4)); }

inline void copy_async_16(uint32_t target, const void* source, bool valid) {
  emulator::start_copy(target, valid ? source : nullptr, 16);
}
inline void copy_async_bytes_if(bool wanted, uint32_t target, const void* source, int bytes) {
  emulator::require(!wanted || reinterpret_cast<uintptr_t>(source) % 16 == 0, "misaligned copy");
  for (int i = 0; wanted && i < 16; i += 2)
    emulator::start_copy(target + i, i < bytes ? static_cast<const char*>(source) + i : nullptr, 2);
}
inline void copy_async_8(uint32_t target, const void* source) { emulator::start_copy(target, source, 8); }
inline void copy_async_4_if(bool wanted, uint32_t target, const void* source) {
  if (wanted) emulator::start_copy(target, source, 4);
}
inline void await_copies() { emulator::finish_copies(); }
inline void prefetch_to_l2_if(bool, const void*) {}

template <class Value>
Value load_if(bool wanted, const Value* address) {
  return wanted ? *address : Value{};
}

inline void store_streaming_if(bool wanted, uint4* address, uint4 x) {
  if (wanted) *address = x;
}

inline uint4 load_vector_if(bool wanted, bool wide, const void* address) {
  uint4 x{};
  if (wanted && reinterpret_cast<uintptr_t>(address) % 8) std::abort();
  if (wanted) std::memcpy(&x, address, wide ? 16 : 8);
  return x;
}

template <class Value>
void store_if(bool wanted, Value* address, Value x) {
  if (wanted) *address = x;
}

inline void release_if(bool wanted, int* counter, int value) {
  if (wanted) *counter = value;
}

// Blocks run one at a time, so one that had to wait would wait for ever.
inline void acquire_if(bool wanted, const int* counter, int least) {
  if (wanted && *counter < least) std::abort();
}

inline void await_count(const int* counter, int least) { acquire_if(true, counter, least); }

// The element of a matrix that half `e` of this lane's register holds.
template <bool Transposed>
uint16_t& matrix_element(const emulator::Words* rows, int matrix, int e) {
  const int g = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + e;
  auto* row = reinterpret_cast<uint16_t*>(emulator::shared_at(rows[8 * matrix + (Transposed ? column : g)][0], 16));
  return row[Transposed ? g : column];
}

inline uint32_t transpose_matrix(uint32_t matrix) {
  const emulator::Words* lanes = emulator::exchange(&matrix, 1);
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  const auto element = [&](int row) { return lanes[4 * row + g / 2][0] >> 16 * (g % 2) & 0xffff; };
  return element(2 * c) | element(2 * c + 1) << 16;
}

template <bool Transposed>
void load_matrices(uint32_t* m, uint32_t row) {
  const emulator::Words* rows = emulator::exchange(&row, 1);
  for (int i = 0; i < 4; ++i)
    m[i] = matrix_element<Transposed>(rows, i, 0) | uint32_t{matrix_element<Transposed>(rows, i, 1)} << 16;
}

template <bool Transposed>
void store_matrices(uint32_t row, const uint32_t* m) {
  const emulator::Words* rows = emulator::exchange(&row, 1);
  for (int i = 0; i < 8; ++i) matrix_element<Transposed>(rows, i / 2, i % 2) = m[i / 2] >> 16 * (i % 2);
}

struct Bf16 {
  static uint32_t round(float x) {
    const uint32_t word = emulator::bits<uint32_t>(x);
    return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  static uint32_t pack(float low, float high) { return round(low) | round(high) << 16; }
  static float2 unpack(uint32_t pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }
  static uint32_t add(uint32_t a, uint32_t b) { return pack(unpack(a).x + unpack(b).x, unpack(a).y + unpack(b).y); }
  static uint32_t add_product(uint32_t pair, uint32_t factors) {
    const float product = unpack(factors).x * unpack(factors).y;
    return pack(unpack(pair).x + product, unpack(pair).y + product);
  }
};

struct F16 {
  static uint32_t round(float x) { return emulator::bits<uint16_t>(static_cast<_Float16>(x)); }
  static uint32_t pack(float low, float high) { return round(low) | round(high) << 16; }
  static float2 unpack(uint32_t pair) {
    return {emulator::bits<_Float16>(uint16_t(pair)), emulator::bits<_Float16>(uint16_t(pair >> 16))};
  }
};

struct F32 {};

inline uint32_t max_lanes(uint32_t x) {
  const emulator::Words* lanes = emulator::exchange(&x, 1);
  for (int i = 0; i < 32; ++i) x = std::max(x, lanes[i][0]);
  return x;
}

template <class Type = Bf16>
void warp_mma(float* d, const uint32_t* a, const uint32_t* b) {
  const uint32_t given[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const emulator::Words* lanes = emulator::exchange(given, 6);
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {  // two of the summed index at a time
      const float2 left = Type::unpack(lanes[4 * g + k % 4][i / 2 + k / 4 * 2]);
      const float2 right = Type::unpack(lanes[4 * (2 * c + i % 2) + k % 4][4 + k / 4]);
      d[i] += left.x * right.x + left.y * right.y;
    }
  }
}

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? 0 : x; }
inline float fast_exp2(float x) { return flushed(std::exp2(x)); }
inline float fast_reciprocal(float x) { return flushed(1 / x); }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }
inline float fast_tanh(float x) { return std::tanh(x); }
inline int opaque(int x) { return x; }

}  // namespace mamba3
