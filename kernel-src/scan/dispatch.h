// Which sweeps serve a problem on a card.
#pragma once

#include "scan/schedule.h"

namespace mamba3 {

struct Card {
  int major;  // of the compute capability
  int processors;
  int shared_bytes;  // of a multiprocessor
  bool warpgroups;   // it runs code that was compiled for sm_90a
};

struct Job {
  enum Kind { kForward, kBackward, kSummary } kind;
  bool aligned;  // y, or in a backward pass all values and their gradients, lie at multiples of 16 bytes
};

// The stages that carry the state. stages.h describes each beside its record.
struct Sweeps {
  cudaError_t (*carry)(const Problem&, const CarrySweep&, bool reverse, cudaStream_t);
  cudaError_t (*outputs)(const Problem&, const OutputSweep&, cudaStream_t);
  cudaError_t (*gradients)(const Problem&, const GradientSweep&, bool reverse, cudaStream_t);
};

struct Kernels : Sweeps {
  cudaError_t (*prepare)(Problem&);  // before a call's first sweep
  Capacity capacity;
  bool needs_tables = true;
  bool reads_unaligned = false;  // v and z, at any multiple of 2 bytes
  cudaError_t (*fused)(const Problem&, const FusedSweep&, cudaStream_t) = nullptr;  // in place of `gradients`
};

Kernels choose_kernels(const Problem& p, const Card& card, const Job& job);

// The sweeps of scan/sweeps for one dtype and rank, or for Mamba-2. Each such set has its own source file, so that they
// compile side by side.
template <class Io, int R, bool Mamba2 = false>
Sweeps compiled_sweeps();

}  // namespace mamba3
