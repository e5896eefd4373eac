// Picks the compiled sweeps for a problem.
#include "scan/sweeps/launch.h"

namespace mamba3 {
namespace {

template <Dtype D>
Sweeps for_ranks(int ranks) {
  return ranks == 1 ? compiled_sweeps<D, 1>() : ranks == 2 ? compiled_sweeps<D, 2>() : compiled_sweeps<D, 4>();
}

Sweeps sweeps(const Problem& p) {
  return p.dtype == Dtype::Bfloat16 ? for_ranks<Dtype::Bfloat16>(p.ranks) : for_ranks<Dtype::Float16>(p.ranks);
}

}  // namespace

cudaError_t sweep_carry(const Problem& p, const CarrySweep& sweep, bool reverse, cudaStream_t stream) {
  return sweeps(p).carry(p, sweep, reverse, stream);
}

cudaError_t sweep_outputs(const Problem& p, const OutputSweep& sweep, cudaStream_t stream) {
  return sweeps(p).outputs(p, sweep, stream);
}

cudaError_t sweep_gradients(const Problem& p, const GradientSweep& sweep, bool reverse, cudaStream_t stream) {
  return sweeps(p).gradients(p, sweep, reverse, stream);
}

}  // namespace mamba3
