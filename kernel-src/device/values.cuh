// Element access to tensors whose dtype is known only at run time.
#pragma once

#include <type_traits>

#include "device/ptx.cuh"
#include "tensors.h"

namespace mamba3 {

MAMBA3_DEVICE int64_t offset(const Values& t, int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) {
  return i * t.stride[0] + j * t.stride[1] + k * t.stride[2] + l * t.stride[3];
}

// For loops that are compiled for one dtype.
template <Dtype D>
struct Element {
  uint16_t bits;
  MAMBA3_DEVICE float get() const { return D == Dtype::Bfloat16 ? Bf16::unpack(bits).x : F16::unpack(bits).x; }
  MAMBA3_DEVICE void set(float x) { bits = D == Dtype::Bfloat16 ? Bf16::pack(x, 0) : F16::pack(x, 0); }
};

template <>
struct Element<Dtype::Float32> {
  float value;
  MAMBA3_DEVICE float get() const { return value; }
  MAMBA3_DEVICE void set(float x) { value = x; }
};

// Returns body(dtype as a compile-time constant).
template <class Body>
auto pick_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::Float32) return body(std::integral_constant<Dtype, Dtype::Float32>{});
  if (dtype == Dtype::Bfloat16) return body(std::integral_constant<Dtype, Dtype::Bfloat16>{});
  return body(std::integral_constant<Dtype, Dtype::Float16>{});
}

// Loads `Count` elements `stride` apart, all at once. If fewer remain, the last one repeats.
template <class Value, int Count>
MAMBA3_DEVICE void load_tokens(Value (&x)[Count], const Value* first, int64_t stride, int remaining) {
  if (remaining >= Count) {
#pragma unroll
    for (int i = 0; i < Count; ++i, first += stride) x[i] = *first;
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) x[i] = *first, first += i + 1 < remaining ? stride : 0;
  }
}

// Four float32 numbers, as one load or store moves them.
MAMBA3_DEVICE uint4 to_bits(const float* x) {
  return {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
}

MAMBA3_DEVICE void from_bits(uint4 bits, float* x) {
  x[0] = __uint_as_float(bits.x), x[1] = __uint_as_float(bits.y);
  x[2] = __uint_as_float(bits.z), x[3] = __uint_as_float(bits.w);
}

// Reads in halves, whatever the dtype: without a branch, several reads can be in flight at once.
MAMBA3_DEVICE float read_at(const void* data, Dtype dtype, int64_t at) {
  const int wide = dtype == Dtype::Float32;
  const uint16_t* halves = static_cast<const uint16_t*>(data) + (at << wide);
  const uint32_t low = halves[0], high = halves[wide];
  return dtype == Dtype::Float16 ? F16::unpack(low).x : __uint_as_float(high << 16 | (wide ? low : 0));
}

MAMBA3_DEVICE int64_t read(const Integers& t, int64_t i, int64_t j = 0) {
  const int64_t at = i * t.stride[0] + j * t.stride[1];
  return t.wide ? static_cast<const int64_t*>(t.data)[at] : static_cast<const int*>(t.data)[at];
}

MAMBA3_DEVICE void write_at(void* data, Dtype dtype, int64_t at, float x) {
  if (dtype == Dtype::Float32) {
    static_cast<float*>(data)[at] = x;
  } else {
    static_cast<uint16_t*>(data)[at] = dtype == Dtype::Bfloat16 ? Bf16::pack(x, 0) : F16::pack(x, 0);
  }
}

template <class... Index>
MAMBA3_DEVICE float read(const Values& t, Index... index) {
  return read_at(t.data, t.dtype, offset(t, index...));
}

// An absent tensor reads as `absent`.
template <class... Index>
MAMBA3_DEVICE float read_or(float absent, const Values& t, Index... index) {
  return t.data ? read(t, index...) : absent;
}

template <class... Index>
MAMBA3_DEVICE void write(float x, const Values& t, Index... index) {
  write_at(t.data, t.dtype, offset(t, index...), x);
}

// `write`, or with `adds` an addition to what is there.
template <class... Index>
MAMBA3_DEVICE void put(bool adds, float x, const Values& t, Index... index) {
  write(adds ? read(t, index...) + x : x, t, index...);
}

MAMBA3_DEVICE char* row(const Rows& t, int batch, int token, int head, int rank = 0) {
  return t.data + batch * t.batch + head * t.head + uint64_t{t.token} * static_cast<uint32_t>(token) +
         uint64_t{t.rank} * static_cast<uint32_t>(rank);
}

}  // namespace mamba3
