#include "scan/sm90/backward/kernel.cuh"
#include "scan/sm90/launch.cuh"

namespace mamba3::sm90 {

cudaError_t gradients(const Problem& p, const FusedSweep& record, cudaStream_t stream) {
  BackwardSweep sweep{record};
  const cudaError_t error = encode_value_maps(p, {{sweep.v_map, p.in.v},
                                                  {sweep.z_map, p.in.z},
                                                  {sweep.dy_map, sweep.keys.upstream.dy},
                                                  {sweep.dv_map, sweep.keys.dvalue},
                                                  {sweep.dz_map, sweep.queries.dvalue}});
  if (error != cudaSuccess) return error;
  return with_sizes(p, [&](auto config) {
    using C = decltype(config);
    return launch_sweep<backward_kernel<C>, BackwardShared<C>>(int64_t{sweep.cut.segments} * p.units, p, sweep, stream);
  });
}

}  // namespace mamba3::sm90
