#include "scan/sm90/backward/kernel.cuh"
#include "scan/sm90/launch.cuh"

namespace mamba3::sm90 {

cudaError_t gradients(const Problem& p, const FusedSweep& record, cudaStream_t stream) {
  BackwardSweep sweep{record};
  const cudaError_t error = encode_value_maps(p, {{sweep.value_maps[kV], p.in.v},
                                                  {sweep.value_maps[kZ], p.in.z},
                                                  {sweep.value_maps[kDy], sweep.keys.upstream.dy},
                                                  {sweep.gradient_maps[0], sweep.keys.dvalue},
                                                  {sweep.gradient_maps[1], sweep.queries.dvalue}});
  if (error != cudaSuccess) return error;
  return with_sizes(p, [&](auto config) {
    using C = decltype(config);
    const int64_t blocks = int64_t{sweep.keys.carry.cut.segments} * p.units;
    return launch_sweep<backward_kernel<C>, BackwardShared<C>>(blocks, p, sweep, stream);
  });
}

}  // namespace mamba3::sm90
