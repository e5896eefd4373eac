// Picks the compiled sweeps for a problem.
#include "scan/config.cuh"
#include "scan/sweeps/launch.h"

namespace mamba3 {
namespace {

Sweeps sweeps(const Problem& p) {
  return with_types(p, [&](auto io, auto r) {
    using Io = decltype(io);
    return p.mamba2 ? compiled_sweeps<Io, 1, true>() : compiled_sweeps<Io, decltype(r)::value>();
  });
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
