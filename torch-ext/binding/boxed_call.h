// The arguments of one operator call, as the kernels see tensors. Only torch's stable interface is used.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "tensors.h"

namespace mamba3 {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// Dtypes go by the C interface's codes: Tensor::scalar_type makes up to a dozen calls into torch to translate one.
inline int32_t code_of(const Tensor& t) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(t.get(), &code));
  return code;
}

inline const int32_t kFloat32 = aoti_torch_dtype_float32(), kBfloat16 = aoti_torch_dtype_bfloat16(),
                     kFloat16 = aoti_torch_dtype_float16(), kFloat64 = aoti_torch_dtype_float64(),
                     kInt32 = aoti_torch_dtype_int32(), kInt64 = aoti_torch_dtype_int64();

inline Dtype dtype_of(int32_t code) {
  if (code == kFloat32) return Dtype::Float32;
  STD_TORCH_CHECK(code == kBfloat16 || code == kFloat16, "mamba3: the CUDA kernels read floats of 16 or 32 bits");
  return code == kBfloat16 ? Dtype::Bfloat16 : Dtype::Float16;
}

inline int32_t device_type_of(const Tensor& t) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(t.get(), &type));
  return type;
}

inline int narrow(int64_t size) { return static_cast<int>(size); }

inline Tensor empty(torch::headeronly::IntHeaderOnlyArrayRef sizes, int32_t dtype, const Tensor& beside) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * sizes[i];
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                                  device_type_of(beside), beside.get_device_index(), &handle));
  return Tensor(handle);
}

constexpr int64_t kMaxStride = 1 << 25;  // so that offsets within a chunk, or a token's ranks, fit in 32 bits

// Takes the arguments off the stack in order, and keeps them, and any copies, alive while the call lasts.
class BoxedCall {
 public:
  BoxedCall(StableIValue* stack, size_t count) : next_(stack) { held_.reserve(2 * count + 1); }

  template <class Scalar>
  Scalar scalar() {
    return torch::stable::detail::to<Scalar>(*next_++);
  }

  const Tensor* tensor() { return hold(scalar<Tensor>()); }

  const Tensor* maybe_tensor() {
    MaybeTensor t = scalar<MaybeTensor>();
    return t ? hold(std::move(*t)) : nullptr;
  }

  const Tensor* hold(Tensor t) { return &held_.emplace_back(std::move(t)); }

  Values values(const Tensor* t) {
    if (!t) return {};
    const int32_t code = code_of(*t);
    if (code == kFloat64) return values(copy(*t, kFloat32));
    Values result{t->data_ptr(), {}, dtype_of(code)};
    const auto strides = t->strides();
    STD_TORCH_CHECK(strides.size() <= 4, "mamba3: a tensor has too many axes");
    std::copy(strides.begin(), strides.end(), result.stride);
    return result;
  }

  Integers integers(const Tensor* t) const {
    if (!t) return {};
    return {t->data_ptr(), {t->stride(0), t->dim() > 1 ? t->stride(1) : 0}, code_of(*t) == kInt64};
  }

  // Values that can be moved in couples, in `dtype` if one is given, copied first if need be.
  Values couples(const Tensor* t, std::optional<int32_t> dtype = {}) {
    if (!t) return {};
    const int32_t code = code_of(*t), wanted = dtype.value_or(code == kFloat64 ? kFloat32 : code);
    const auto sizes = t->sizes(), strides = t->strides();
    int64_t offsets = reinterpret_cast<intptr_t>(t->data_ptr()) / 2;
    for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) offsets |= sizes[axis] > 1 ? strides[axis] : 0;
    const bool fits = code == wanted && strides.back() == 1 && (code == kFloat32 || offsets % 2 == 0) &&
                      (sizes.size() < 3 || strides[1] < kMaxStride);
    return values(fits ? t : copy(*t, wanted));
  }

  // (B, S, H, P) or (B, S, R, G, N), copied first if it has another dtype or its rows are not aligned.
  Rows rows(const Tensor* t, int32_t dtype, int alignment) {
    if (!t) return {};
    const auto sizes = t->sizes(), strides = t->strides();
    const size_t last = sizes.size() - 1;
    const auto bytes = [&](size_t axis) { return sizes[axis] > 1 ? 2 * strides[axis] : 0; };
    const int64_t token = bytes(1), rank = last == 4 ? bytes(2) : 0;
    const Rows result{static_cast<char*>(t->data_ptr()), bytes(0), bytes(last - 1), static_cast<uint32_t>(token),
                      static_cast<uint32_t>(rank)};
    const int64_t offsets = reinterpret_cast<intptr_t>(result.data) | result.batch | result.head | token | rank;
    const bool fits = strides[last] == 1 && offsets % alignment == 0 && (token | rank) < kMaxStride;
    if (fits && code_of(*t) == dtype) return result;
    STD_TORCH_CHECK(t != copied_, "mamba3: one token's row is too wide for the CUDA kernels");
    return rows(copy(*t, dtype), dtype, alignment);
  }

  // Contiguous float32 that can be moved in pairs, copied first if need be.
  float* floats(const Tensor* t) {
    if (!t) return nullptr;
    const bool fits =
        code_of(*t) == kFloat32 && t->is_contiguous() && reinterpret_cast<uintptr_t>(t->data_ptr()) % 8 == 0;
    return static_cast<float*>((fits ? t : copy(*t, kFloat32))->data_ptr());
  }

 private:
  const Tensor* copy(const Tensor& t, int32_t dtype) {
    Tensor result = empty(t.sizes(), dtype, t);
    torch::stable::copy_(result, t);
    return copied_ = hold(std::move(result));
  }

  StableIValue* next_;
  std::vector<Tensor> held_;  // never grows past what is reserved: a copy or a buffer an argument, and the workspace
  const Tensor* copied_ = nullptr;
};

}  // namespace mamba3
