// Four adjacent elements at a time, of one row of a matrix whose dtype is known only at run time. A load has no branch
// and converts nothing, so many can be in flight at once. A thread holds the same elements whether or not the rows are
// aligned, so the strides change no bit of a sum.
#pragma once

#include "device/pack.cuh"

namespace mamba3 {

struct Vec4 {
  float x[4];

  MAMBA3_DEVICE float& operator[](int i) { return x[i]; }
  MAMBA3_DEVICE float operator[](int i) const { return x[i]; }
};

// Whether each of these has rows of whole, aligned vectors.
template <class... Matrices>
bool fit_vec4s(int width, const Matrices&... matrices) {
  return width % 4 == 0 && (fits_packs(matrices, 1, 4) && ...);
}

template <bool Aligned>
class Vec4Row {
 public:
  // `width` elements from the column `first` on. An absent matrix has none.
  MAMBA3_DEVICE Vec4Row(const Values& t, int64_t row, int width, int64_t first = 0)
      : t_(t), width_(t.data ? width : 0), start_(offset(t, row) + first * (Aligned ? 1 : t.stride[1])) {}

  // Zeros past the end of the row.
  MAMBA3_DEVICE uint4 load(int at) const {
    if constexpr (Aligned) return load_vector_if(at < width_, wide(), address(at));
    const auto one = [&](int i) { return i < width_ ? __float_as_uint(read_at(t_.data, t_.dtype, place(i))) : 0u; };
    return {one(at), one(at + 1), one(at + 2), one(at + 3)};
  }

  MAMBA3_DEVICE Vec4 numbers(uint4 loaded) const {
    if (!Aligned || wide()) {
      return {__uint_as_float(loaded.x), __uint_as_float(loaded.y), __uint_as_float(loaded.z),
              __uint_as_float(loaded.w)};
    }
    const float2 low = half() ? F16::unpack(loaded.x) : Bf16::unpack(loaded.x);
    const float2 high = half() ? F16::unpack(loaded.y) : Bf16::unpack(loaded.y);
    return {low.x, low.y, high.x, high.y};
  }

  MAMBA3_DEVICE Vec4 read(int at) const { return numbers(load(at)); }

  MAMBA3_DEVICE void store(const Vec4& x, int at) const {
    if constexpr (Aligned) {
      const auto pack = [&](int i) { return half() ? F16::pack(x[i], x[i + 1]) : Bf16::pack(x[i], x[i + 1]); };
      store_if(at < width_ && wide(), static_cast<uint4*>(address(at)),
               {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])});
      store_if(at < width_ && !wide(), static_cast<uint2*>(address(at)), {pack(0), pack(2)});
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (at + i < width_) write_at(t_.data, t_.dtype, place(at + i), x[i]);
      }
    }
  }

 private:
  MAMBA3_DEVICE bool wide() const { return t_.dtype == Dtype::Float32; }
  MAMBA3_DEVICE bool half() const { return t_.dtype == Dtype::Float16; }
  MAMBA3_DEVICE int64_t place(int at) const { return start_ + at * t_.stride[1]; }
  MAMBA3_DEVICE void* address(int at) const { return static_cast<char*>(t_.data) + (start_ + at) * (wide() ? 4 : 2); }

  const Values& t_;
  const int width_;
  const int64_t start_;
};

}  // namespace mamba3
