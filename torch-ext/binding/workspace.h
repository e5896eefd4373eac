// The memory that an operator needs beside its results. Python allocates it, because an error that passes through
// torch's stable interface loses its type: running out of memory here would not raise torch.OutOfMemoryError.
// A small scan's is the exception, since Python's allocation would be a tenth of that call. If it cannot be had here,
// it too is left to Python.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

namespace mamba3 {

// Hands out pieces of the caller's buffer. Past its end it only counts, and the operator must then launch nothing.
class Workspace {
 public:
  explicit Workspace(const torch::stable::Tensor* bytes)
      : start_(bytes ? reinterpret_cast<uintptr_t>(bytes->data_ptr()) : kAlignment),
        size_(bytes ? bytes->numel() : 0) {}

  template <class Element = char>
  Element* take(int64_t count) {
    const uintptr_t piece = start_ + needed_;
    needed_ += (count * sizeof(Element) + kAlignment - 1) / kAlignment * kAlignment;
    return reinterpret_cast<Element*>(piece);
  }

  // As `take`, but a small piece that is all the call needs is allocated here, on the device of `beside`.
  void* take_last(int64_t bytes, const torch::stable::Tensor& beside) {
    if (needed_ > 0 || bytes > kSmallBytes) return take(bytes);
    const int64_t stride = 1;
    int32_t device_type;
    AtenTensorHandle handle;
    if (aoti_torch_get_device_type(beside.get(), &device_type) != AOTI_TORCH_SUCCESS ||
        aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), device_type, beside.get_device_index(),
                                 &handle) != AOTI_TORCH_SUCCESS)
      return take(bytes);
    return own_.emplace(handle).data_ptr();
  }

  int64_t needed() const { return needed_; }
  bool suffices() const { return needed_ <= size_; }

 private:
  static constexpr int64_t kAlignment =
      256;  // also the start of no buffer: a null piece would read as an absent tensor
  static constexpr int64_t kSmallBytes = 1 << 20;  // torch's allocator serves these from its pool of small blocks
  const uintptr_t start_;
  const int64_t size_;
  int64_t needed_ = 0;
  std::optional<torch::stable::Tensor> own_;
};

}  // namespace mamba3
