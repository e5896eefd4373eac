// Defines compiled_sweeps, for the files that instantiate it.
#pragma once

#include "device/launch.cuh"
#include "scan/dispatch.h"
#include "scan/sweeps/carry.cuh"
#include "scan/sweeps/gradients.cuh"
#include "scan/sweeps/outputs.cuh"

namespace mamba3 {

template <auto Kernel, class Shared, class Sweep>
cudaError_t launch_sweep(int64_t blocks, const Problem& p, const Sweep& sweep, cudaStream_t stream) {
  static_assert(sizeof(Shared) <= kSweepSharedBytes);
  const cudaError_t error = allow_shared<Kernel, sizeof(Shared)>();
  return error != cudaSuccess ? error : launch(Kernel, blocks, kThreads, sizeof(Shared), stream, p, sweep);
}

// Returns body(Config), for a sweep that finds Y. Only the norm's backward pass asks for it as the gradient sweeps see
// it.
template <class C, class Body>
cudaError_t with_rounding(bool as_gradients, Body body) {
  if constexpr (!C::kMamba2) {
    if (as_gradients) return body(C{});
  }
  return body(typename C::Forward{});
}

template <class Io, int R, bool Mamba2>
Sweeps compiled_sweeps() {
  return {
      [](const Problem& p, const CarrySweep& sweep, bool reverse, cudaStream_t stream) {
        return with_config<Io, R, Mamba2>(p, [&](auto config) {
          const int64_t blocks = int64_t{handing_parts(sweep.carry)} * p.units;
          using C = decltype(config);
          if (reverse) return launch_sweep<carry_kernel<C, true>, CarryShared<C>>(blocks, p, sweep, stream);
          return with_rounding<C>(sweep.as_gradients, [&](auto chosen) {
            using D = decltype(chosen);
            return launch_sweep<carry_kernel<D, false>, CarryShared<D>>(blocks, p, sweep, stream);
          });
        });
      },
      [](const Problem& p, const OutputSweep& sweep, cudaStream_t stream) {
        return with_config<Io, R, Mamba2>(p, [&](auto config) {
          return with_rounding<decltype(config)>(sweep.as_gradients, [&](auto chosen) {
            using C = decltype(chosen);
            const int64_t blocks = int64_t{sweep.carry.cut.segments} * p.units;
            return launch_sweep<outputs_kernel<C>, OutputShared<C>>(blocks, p, sweep, stream);
          });
        });
      },
      [](const Problem& p, const GradientSweep& sweep, bool reverse, cudaStream_t stream) {
        return with_config<Io, R, Mamba2>(p, [&](auto config) {
          using C = decltype(config);
          const int64_t blocks = int64_t{sweep.carry.cut.segments} * p.units;
          if (Mamba2 && !reverse && !p.in.z.data) {
            return launch_sweep<gradients_kernel<C, false, !Mamba2>, GradientShared<C>>(blocks, p, sweep, stream);
          }
          return reverse ? launch_sweep<gradients_kernel<C, true>, GradientShared<C>>(blocks, p, sweep, stream)
                         : launch_sweep<gradients_kernel<C, false>, GradientShared<C>>(blocks, p, sweep, stream);
        });
      },
  };
}

}  // namespace mamba3
