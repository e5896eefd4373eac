// Two adjacent elements at a time, of a tensor whose dtype is known only at run time. Its last axis is contiguous,
// and its rows are 4-byte aligned. A load has no branch and converts nothing, so many can be in flight at once.
#pragma once

#include "device/values.cuh"

namespace mamba3 {

class Vec2View {
 public:
  // From the element at this offset on.
  MAMBA3_DEVICE Vec2View(const Values& t, int64_t start) : Vec2View(t, start, t.dtype) {}

  // Where the dtype is a constant, the compiler drops the selections.
  MAMBA3_DEVICE Vec2View(const Values& t, int64_t start, Dtype dtype)
      : half_(dtype == Dtype::Float16),
        size_(dtype == Dtype::Float32 ? 4 : 2),
        first_(static_cast<char*>(t.data) + start * size_) {}

  // The one word of two 16-bit elements is read twice.
  MAMBA3_DEVICE uint2 load(int element = 0) const {
    element = opaque(element);
    return {*word(element, 0), *word(element, size_ & 4)};
  }

  MAMBA3_DEVICE float2 numbers(uint2 loaded) const {
    const float2 f16s = F16::unpack(loaded.x);
    const uint32_t x = __byte_perm(loaded.x, 0, wide() ? 0x3210 : 0x1044);
    const uint32_t y = __byte_perm(loaded.y, 0, wide() ? 0x3210 : 0x3244);
    return {half_ ? f16s.x : __uint_as_float(x), half_ ? f16s.y : __uint_as_float(y)};
  }

  MAMBA3_DEVICE void store(float2 x, int element = 0) const {
    *word(element, 0) = first_word(x);
    store_if(wide(), reinterpret_cast<float*>(word(element, 4)), x.y);
  }

  // What storing and loading would give.
  MAMBA3_DEVICE float2 rounded(float2 x) const {
    return numbers({first_word(x), wide() ? __float_as_uint(x.y) : first_word(x)});
  }

 private:
  MAMBA3_DEVICE uint32_t first_word(float2 x) const {
    const uint32_t f16s = F16::pack(x.x, x.y), bf16s = Bf16::pack(x.x, x.y);
    return wide() ? __float_as_uint(x.x) : half_ ? f16s : bf16s;
  }

  MAMBA3_DEVICE bool wide() const { return size_ == 4; }

  MAMBA3_DEVICE uint32_t* word(int element, int bytes) const {
    return reinterpret_cast<uint32_t*>(first_ + bytes + int64_t{element} * size_);
  }

  const bool half_;
  const int size_;  // of an element, in bytes
  char* const first_;
};

}  // namespace mamba3
