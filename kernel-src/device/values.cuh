// Element access to tensors whose dtype is known only at run time.
#pragma once

#include <type_traits>

#include "device/ptx.cuh"
#include "tensors.h"

namespace mamba3 {

MAMBA3_DEVICE int64_t offset(const Values& t, int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) {
  return i * t.stride[0] + j * t.stride[1] + k * t.stride[2] + l * t.stride[3];
}

template <Dtype D>
MAMBA3_DEVICE float read_as(const void* data, int64_t at) {
  if constexpr (D == Dtype::Float32) return static_cast<const float*>(data)[at];
  if constexpr (D == Dtype::Bfloat16) return Bf16::unpack(static_cast<const uint16_t*>(data)[at]).x;
  if constexpr (D == Dtype::Float16) return F16::unpack(static_cast<const uint16_t*>(data)[at]).x;
  if constexpr (D == Dtype::Float64) return static_cast<float>(static_cast<const double*>(data)[at]);
}

template <Dtype D>
MAMBA3_DEVICE void write_as(void* data, int64_t at, float x) {
  if constexpr (D == Dtype::Float32) static_cast<float*>(data)[at] = x;
  if constexpr (D == Dtype::Bfloat16) static_cast<uint16_t*>(data)[at] = static_cast<uint16_t>(Bf16::pack(x, 0));
  if constexpr (D == Dtype::Float16) static_cast<uint16_t*>(data)[at] = static_cast<uint16_t>(F16::pack(x, 0));
  if constexpr (D == Dtype::Float64) static_cast<double*>(data)[at] = x;
}

// Calls `body` with the dtype as a compile-time constant, so that a loop inside it does not branch on the dtype.
template <class Body>
MAMBA3_DEVICE auto with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::Float32) return body(std::integral_constant<Dtype, Dtype::Float32>{});
  if (dtype == Dtype::Bfloat16) return body(std::integral_constant<Dtype, Dtype::Bfloat16>{});
  if (dtype == Dtype::Float16) return body(std::integral_constant<Dtype, Dtype::Float16>{});
  return body(std::integral_constant<Dtype, Dtype::Float64>{});
}

MAMBA3_DEVICE float read_at(const void* data, Dtype dtype, int64_t at) {
  return with_dtype(dtype, [&](auto d) { return read_as<decltype(d)::value>(data, at); });
}

MAMBA3_DEVICE void write_at(void* data, Dtype dtype, int64_t at, float x) {
  with_dtype(dtype, [&](auto d) { write_as<decltype(d)::value>(data, at, x); });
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

MAMBA3_DEVICE char* row(const Rows& t, int batch, int token, int head, int rank = 0) {
  return t.data + batch * t.batch + head * t.head + uint64_t{t.token} * static_cast<uint32_t>(token) +
         uint64_t{t.rank} * static_cast<uint32_t>(rank);
}

}  // namespace mamba3
