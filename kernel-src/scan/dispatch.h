// Which sweeps serve a problem on a card.
#pragma once

#include "scan/stages.h"

namespace mamba3 {

struct Card {
  int major;  // of the compute capability
  int processors;
  int shared_bytes;  // of a multiprocessor
};

// The stages that carry the state. stages.h describes each beside its record.
struct Sweeps {
  cudaError_t (*carry)(const Problem&, const CarrySweep&, bool reverse, cudaStream_t);
  cudaError_t (*outputs)(const Problem&, const OutputSweep&, cudaStream_t);
  cudaError_t (*gradients)(const Problem&, const GradientSweep&, bool reverse, cudaStream_t);
};

struct Kernels : Sweeps {
  cudaError_t (*prepare)(Problem&);  // after a call's first launch, and before its first sweep
  int slots;                         // the sweeps' thread blocks that the card runs at once
};

Kernels choose_kernels(const Problem& p, const Card& card);

// The sweeps of scan/sweeps for one dtype and rank, or for Mamba-2. Each such set has its own source file, so that they
// compile side by side.
template <class Io, int R, bool Mamba2 = false>
Sweeps compiled_sweeps();

}  // namespace mamba3
