// The sweeps that are designed for Hopper. Each takes a multiprocessor's whole shared memory.
#pragma once

#include "scan/stages.h"

namespace mamba3::sm90 {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kForwardUnits = 2;  // the most that a thread block takes

// The options are those of the three published layers, and are compiled in. An SM's instruction cache holds 2,048
// instructions, which the warps' loops together nearly fill, and a branch around unused code would cost more of it.
constexpr bool serves(const Problem& p) {
  const Operands& in = p.in;
  const bool siso = p.interleaved && !in.mimo_v.data && !in.mimo_o.data && !in.mimo_z.data;
  const bool layer = p.mamba2 ? !in.z.data : in.z.data && p.Na > 0 && (p.R == 1 ? siso : !p.interleaved);
  return layer && !p.by_rank && !in.norm_weight.data && p.dtype == Dtype::Bfloat16 && p.R <= 4 && p.key_blocks == 1 &&
         p.Na <= kPanelPairs && p.P % 8 == 0;
}

// The forward sweep pairs the units of a group, and reads the tokens' scalars and angles itself.
constexpr bool serves_forward(const Problem& p) {
  const auto readable = [](const Values& t, int token_axis) {
    return !t.data || (t.dtype != Dtype::Float16 && t.stride[token_axis] < (1 << 29));
  };
  return p.units > p.G && readable(p.in.adt, 2) && readable(p.in.dt, 2) && readable(p.in.trap, 2) &&
         readable(p.in.angles, 1);
}

// The thread blocks of one segment, if each takes that many units.
constexpr int forward_blocks(const Problem& p, int units = kForwardUnits) {
  return p.G * ((p.units / p.G + units - 1) / units);
}

// These two need no tables but those of a packed batch's chunks. The carry runs forward only.
cudaError_t carry(const Problem& p, const CarrySweep& sweep, bool reverse, cudaStream_t stream);
cudaError_t outputs(const Problem& p, const OutputSweep& sweep, cudaStream_t stream);

cudaError_t gradients(const Problem& p, const FusedSweep& sweep, cudaStream_t stream);

}  // namespace mamba3::sm90
