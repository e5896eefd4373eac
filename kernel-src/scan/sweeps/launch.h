// The sweeps for one dtype and rank, or for Mamba-2. Each such set has its own source file, so that they compile side
// by side.
#pragma once

#include "scan/stages.h"

namespace mamba3 {

struct Sweeps {
  cudaError_t (*carry)(const Problem&, const CarrySweep&, bool reverse, cudaStream_t);
  cudaError_t (*outputs)(const Problem&, const OutputSweep&, cudaStream_t);
  cudaError_t (*gradients)(const Problem&, const GradientSweep&, bool reverse, cudaStream_t);
};

template <class Io, int R, bool Mamba2 = false>
Sweeps compiled_sweeps();

}  // namespace mamba3
