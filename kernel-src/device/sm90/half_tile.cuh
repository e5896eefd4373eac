// Half of the columns of a 64 x 64 product, so that two warpgroups can share one (sm_90a only).
#pragma once

#include "device/tile.cuh"

namespace mamba3 {

// 64 x 32, laid out as the first half of an Accumulator.
struct HalfAccumulator {
  float x[16];
  MAMBA3_DEVICE float& at(int j, int h, int e) { return x[4 * j + 2 * h + e]; }
};

#define MAMBA3_FOUR(mode, i) mode(d.x[i]), mode(d.x[i + 1]), mode(d.x[i + 2]), mode(d.x[i + 3])
#define MAMBA3_SUMS(mode) MAMBA3_FOUR(mode, 0), MAMBA3_FOUR(mode, 4), MAMBA3_FOUR(mode, 8), MAMBA3_FOUR(mode, 12)
#define MAMBA3_WGMMA(add, mode)                                                                                       \
  asm volatile(                                                                                                       \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, " \
      "%13, %14, %15}, %16, %17, " add ", 1, 1, 0, 0;"                                                                \
      : MAMBA3_SUMS(mode)                                                                                             \
      : "l"(wgmma::descriptor(left + k * kStepAlongRows)), "l"(wgmma::descriptor(right + k * kStepAlongRows)))

MAMBA3_DEVICE void pin(HalfAccumulator& d) { asm volatile("" : MAMBA3_SUMS("+f")::"memory"); }

// d = a * b^T or d += a * b^T, for that half of b's rows.
template <Into I>
MAMBA3_DEVICE void multiply_half(HalfAccumulator& d, const Tile& a, const Tile& b, int half) {
#ifdef MAMBA3_HOPPER
  const uint32_t left = wgmma::locate(&a, wgmma::kLeft);
  const uint32_t right = wgmma::locate(&b, wgmma::kRight) + half * (sizeof(Tile) / 2 / 16);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (I == kAdd || k > 0) {
      MAMBA3_WGMMA("1", "+f");
    } else {
      MAMBA3_WGMMA("0", "=f");
    }
  }
#endif
}

#undef MAMBA3_WGMMA
#undef MAMBA3_SUMS
#undef MAMBA3_FOUR

}  // namespace mamba3
