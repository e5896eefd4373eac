// How the kernels see a tensor: a pointer and strides. A null pointer is an absent tensor.
#pragma once

#include <cstdint>

namespace mamba3 {

enum class Dtype : int { Float32, Bfloat16, Float16 };

// A tensor of any of these dtypes and any strides (in elements), read and written as float32.
struct Values {
  void* data;
  int64_t stride[4];
  Dtype dtype;
};

// int32 or int64, with up to two axes. Strides are in elements.
struct Integers {
  const void* data;
  int64_t stride[2];
  bool wide;
};

// A tensor that is moved in vectors: its last axis is contiguous. Strides are in bytes.
struct Rows {
  char* data;
  int64_t batch, head;
  uint32_t token, rank;
};

inline bool is_aligned(const Rows& t, int bytes = 16) {
  return (reinterpret_cast<intptr_t>(t.data) | t.batch | t.head | t.token | t.rank) % bytes == 0;
}

}  // namespace mamba3
