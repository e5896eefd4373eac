// The arguments of one operator call, as the kernels see tensors. Only torch's stable interface is used.
#pragma once

#ifdef Py_LIMITED_API  // the tests' emulator is no Python module
#include <Python.h>
#endif

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <type_traits>
#include <vector>

#include "tensors.h"
#include "workspace.h"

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

constexpr int64_t kMaxStride = 1 << 25;  // so that offsets within a chunk, or a token's ranks, fit in 32 bits

// Takes the arguments off the stack in order, and keeps them alive while the call lasts. Copies go to the workspace.
class BoxedCall {
 public:
  BoxedCall(StableIValue* stack, size_t count) : next_(stack), held_(reserved(count)), workspace(maybe_tensor()) {}

#ifdef Py_LIMITED_API
  // torch takes the GIL for each tensor that it hands back to Python's sole ownership. Here it is taken once for all.
  ~BoxedCall() {
    const PyGILState_STATE before = PyGILState_Ensure();
    held_.clear();
    PyGILState_Release(before);
  }
#endif

  template <class Scalar>
  Scalar scalar() {
    return torch::stable::detail::to<Scalar>(*next_++);
  }

  const Tensor* tensor() { return hold(scalar<Tensor>()); }

  const Tensor* maybe_tensor() {
    MaybeTensor t = scalar<MaybeTensor>();
    return t ? hold(std::move(*t)) : nullptr;
  }

  Values values(const Tensor* t) {
    if (!t) return {};
    const int32_t code = code_of(*t);
    return values_of(code == kFloat64 ? copy(*t, kFloat32) : strided(*t, code));
  }

  Integers integers(const Tensor* t) const {
    if (!t) return {};
    return {t->data_ptr(), {t->stride(0), t->dim() > 1 ? t->stride(1) : 0}, code_of(*t) == kInt64};
  }

  // A matrix whose rows are contiguous, copied first if need be.
  Values contiguous_rows(const Tensor* t) {
    return t->stride(1) == 1 || t->size(1) == 1 ? values(t) : values_of(copy(*t, code_of(*t)));
  }

  // Values that can be moved as vectors of two, in `dtype` if one is given, copied first if need be.
  Values vec2s(const Tensor* t, std::optional<int32_t> dtype = {}) {
    if (!t) return {};
    const int32_t code = code_of(*t), wanted = dtype.value_or(code == kFloat64 ? kFloat32 : code);
    const auto sizes = t->sizes(), strides = t->strides();
    int64_t offsets = reinterpret_cast<intptr_t>(t->data_ptr()) / 2;
    for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) offsets |= sizes[axis] > 1 ? strides[axis] : 0;
    const bool fits = code == wanted && strides.back() == 1 && (code == kFloat32 || offsets % 2 == 0) &&
                      (sizes.size() < 3 || strides[1] < kMaxStride);
    return values_of(fits ? strided(*t, code) : copy(*t, wanted));
  }

  // (B, S, H, P) or (B, S, R, G, N), copied first if it has another dtype or its rows are not aligned.
  Rows rows(const Tensor* t, int32_t dtype, int alignment) {
    if (!t) return {};
    const auto sizes = t->sizes();
    const size_t last = sizes.size() - 1;
    const auto as_rows = [&](const Strided& s) -> std::optional<Rows> {
      const auto bytes = [&](size_t axis) {
        return sizes[axis] > 1 ? (dtype == kFloat32 ? 4 : 2) * s.stride[axis] : 0;
      };
      const int64_t batch = bytes(0), head = bytes(last - 1), token = bytes(1), rank = last == 4 ? bytes(2) : 0;
      const int64_t offsets = reinterpret_cast<intptr_t>(s.data) | batch | head | token | rank;
      if (s.dtype != dtype || s.stride[last] != 1 || offsets % alignment || (token | rank) >= kMaxStride) return {};
      return Rows{static_cast<char*>(s.data), batch, head, static_cast<uint32_t>(token), static_cast<uint32_t>(rank)};
    };
    std::optional<Rows> result = as_rows(strided(*t, code_of(*t)));
    if (!result) result = as_rows(copy(*t, dtype));
    STD_TORCH_CHECK(result, "mamba3: one token's row is too wide for the CUDA kernels");
    return *result;
  }

  // Contiguous float32 that can be moved in pairs, copied first if need be.
  float* floats(const Tensor* t) {
    if (!t) return nullptr;
    const bool fits =
        code_of(*t) == kFloat32 && t->is_contiguous() && reinterpret_cast<uintptr_t>(t->data_ptr()) % 8 == 0;
    return static_cast<float*>(fits ? t->data_ptr() : copy(*t, kFloat32).data);
  }

 private:
  struct Strided {
    void* data;
    int32_t dtype;
    int64_t axes, stride[5];
  };

  static Strided strided(const Tensor& t, int32_t dtype) {
    const auto strides = t.strides();
    Strided result{t.data_ptr(), dtype, static_cast<int64_t>(strides.size())};
    STD_TORCH_CHECK(strides.size() <= std::size(result.stride), "mamba3: a tensor has too many axes");
    std::copy(strides.begin(), strides.end(), result.stride);
    return result;
  }

  static Values values_of(const Strided& s) {
    STD_TORCH_CHECK(s.axes <= 4, "mamba3: a tensor has too many axes");
    return {s.data, {s.stride[0], s.stride[1], s.stride[2], s.stride[3]}, dtype_of(s.dtype)};
  }

  // Contiguous, in float32 or a 16-bit dtype.
  Strided copy(const Tensor& t, int32_t dtype) {
    const auto sizes = t.sizes();
    Strided result = strided(t, dtype);
    int64_t count = 1;
    for (int64_t axis = result.axes - 1; axis >= 0; --axis) result.stride[axis] = count, count *= sizes[axis];
    result.data = workspace.take(count * (dtype == kFloat32 ? 4 : 2));
    if (count == 0 || !workspace.suffices()) return result;
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(result.data, result.axes, sizes.data(), result.stride, 0,
                                                              dtype, device_type_of(t), t.get_device_index(), &handle));
    Tensor target(handle);
    torch::stable::copy_(target, t);
    return result;
  }

  static std::vector<Tensor> reserved(size_t count) {
    std::vector<Tensor> tensors;
    tensors.reserve(count);  // so that pointers to them stay valid
    return tensors;
  }

  const Tensor* hold(Tensor t) { return &held_.emplace_back(std::move(t)); }

  StableIValue* next_;
  std::vector<Tensor> held_;

 public:
  Workspace workspace;
};

// Every operator's first argument is its workspace, and it returns the bytes of that which the call needs. If they are
// more than it got, it has written no result.
#define MAMBA3_SCHEMA(name, arguments) "cuda_" name "(Tensor!? workspace, " arguments ") -> int"

// In place of the bytes, from an operator that checks its arguments and does not take these.
constexpr int64_t kRefused = -1;

// The kernel that torch calls. `Run` may return whether it took the arguments.
template <auto Run>
void boxed(StableIValue* stack, uint64_t count, uint64_t) {
  BoxedCall call(stack, count);
  bool taken = true;
  if constexpr (std::is_void_v<decltype(Run(call))>) {
    Run(call);
  } else {
    taken = Run(call);
  }
  stack[0] = torch::stable::detail::from(taken ? call.workspace.needed() : kRefused);
}

}  // namespace mamba3
