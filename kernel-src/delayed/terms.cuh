// Operands of mma.sync as sums of bfloat16 terms. Three terms hold a float32 exactly.
#pragma once

#include "device/ptx.cuh"

namespace mamba3 {

// A left operand has 4 words a term, and a right one 2.
template <int Count, int Words>
struct Terms {
  uint32_t term[Count][Words];

  MAMBA3_DEVICE void set(int word, float2 x) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      term[i][word] = Bf16::pack(x.x, x.y);
      const float2 taken = Bf16::unpack(term[i][word]);
      x = {x.x - taken.x, x.y - taken.y};
    }
  }
};

// d += a b, less the products that are smaller than the last term. The small ones come first, because tensor cores
// truncate their sums.
template <int Left, int Right>
MAMBA3_DEVICE void multiply_terms(float* d, const Terms<Left, 4>& a, const Terms<Right, 2>& b) {
#pragma unroll
  for (int order = (Left > Right ? Left : Right) - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i < Left; ++i) {
      if (i <= order && order - i < Right) warp_mma(d, a.term[i], b.term[order - i]);
    }
  }
}

}  // namespace mamba3
