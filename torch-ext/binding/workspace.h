// The memory that an operator needs beside its results. Python allocates it, because an error that passes through
// torch's stable interface loses its type: running out of memory here would not raise torch.OutOfMemoryError.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>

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

  int64_t needed() const { return needed_; }
  bool suffices() const { return needed_ <= size_; }

 private:
  static constexpr int64_t kAlignment =
      256;  // also the start of no buffer: a null piece would read as an absent tensor
  const uintptr_t start_;
  const int64_t size_;
  int64_t needed_ = 0;
};

}  // namespace mamba3
