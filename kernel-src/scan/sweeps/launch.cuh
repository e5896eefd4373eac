// Defines compiled_sweeps, for the files that instantiate it.
#pragma once

#include "scan/sweeps/carry.cuh"
#include "scan/sweeps/gradients.cuh"
#include "scan/sweeps/launch.h"
#include "scan/sweeps/outputs.cuh"

namespace mamba3 {

template <class Shared, class Sweep>
cudaError_t launch_sweep(void (*kernel)(Problem, Sweep), int64_t blocks, const Problem& p, const Sweep& sweep,
                         cudaStream_t stream) {
  static_assert(sizeof(Shared) <= kSweepSharedBytes);
  return launch(kernel, blocks, kThreads, sizeof(Shared), stream, p, sweep);
}

template <class Io, int R>
Sweeps compiled_sweeps() {
  return {
      [](const Problem& p, const CarrySweep& sweep, bool reverse, cudaStream_t stream) {
        return with_config<Io, R>(p, [&](auto config) {
          using C = decltype(config);
          const int64_t blocks = int64_t{sweep.carry.cut.segments - 1} * p.units;
          return launch_sweep<CarryShared<C>>(reverse ? carry_kernel<C, true> : carry_kernel<C, false>, blocks, p,
                                              sweep, stream);
        });
      },
      [](const Problem& p, const OutputSweep& sweep, cudaStream_t stream) {
        return with_config<Io, R>(p, [&](auto config) {
          using C = decltype(config);
          const int64_t blocks = int64_t{sweep.carry.cut.segments} * p.units;
          return launch_sweep<OutputShared<C>>(outputs_kernel<C>, blocks, p, sweep, stream);
        });
      },
      [](const Problem& p, const GradientSweep& sweep, bool reverse, cudaStream_t stream) {
        return with_config<Io, R>(p, [&](auto config) {
          using C = decltype(config);
          const int64_t blocks = int64_t{sweep.carry.cut.segments} * p.G * sweep.slicing.per_group;
          return launch_sweep<GradientShared<C>>(reverse ? gradients_kernel<C, true> : gradients_kernel<C, false>,
                                                 blocks, p, sweep, stream);
        });
      },
  };
}

}  // namespace mamba3
