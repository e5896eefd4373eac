// The layout of the slices' sums of dq or dk, which the gradient sweeps write and sum_slices reads.
#pragma once

#include "device/ptx.cuh"
#include "scan/problem.h"

namespace mamba3 {

// An element is 8 bytes: the first sides of pair 32 block + 8 plane + 2c and the next, then their second sides.
// Each warp of a sweep has its own plane, and two ranks lie side by side so that a thread moves 16 bytes at once.
MAMBA3_DEVICE int64_t slice_offset(const Problem& p, int slice, int plane, int token, int block = 0, int r = 0,
                                   int c = 0) {
  const int within = p.ranks == 1 ? c : r / 2 * 8 + 2 * c + r % 2;
  return (((int64_t{slice} * kSweepWarps + plane) * p.tokens + token) * p.blocks + block) * 4 * p.ranks + within;
}

}  // namespace mamba3
