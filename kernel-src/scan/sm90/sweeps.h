// The sweeps that are designed for Hopper. Each takes a multiprocessor's whole shared memory.
#pragma once

#include "scan/stages.h"

namespace mamba3::sm90 {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kForwardUnits = 2;  // of a thread block

// The thread blocks of one segment.
constexpr int forward_blocks(const Problem& p) { return p.G * ((p.units / p.G + kForwardUnits - 1) / kForwardUnits); }

// These two need no tables but those of a packed batch's chunks. The carry runs forward only.
cudaError_t carry(const Problem& p, const CarrySweep& sweep, bool reverse, cudaStream_t stream);
cudaError_t outputs(const Problem& p, const OutputSweep& sweep, cudaStream_t stream);

cudaError_t gradients(const Problem& p, const FusedSweep& sweep, cudaStream_t stream);

}  // namespace mamba3::sm90
