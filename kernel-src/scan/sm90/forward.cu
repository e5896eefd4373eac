#include "scan/sm90/forward/kernel.cuh"
#include "scan/sm90/launch.cuh"

namespace mamba3::sm90 {
namespace {

Track track(const Values& t, int head_axis, int token_axis) {
  const int wide = t.dtype == Dtype::Float32, size = 2 << wide;
  const auto bytes = [&](int axis) { return size * t.stride[axis]; };
  return {static_cast<const char*>(t.data),    bytes(0), bytes(head_axis), bytes(3),
          static_cast<int>(bytes(token_axis)), wide};
}

template <bool Outputs>
cudaError_t run(const Problem& p, const OutputSweep& record, int segments, cudaStream_t stream) {
  ForwardSweep sweep{record,
                     track(p.in.adt, 1, 2),
                     track(p.in.dt, 1, 2),
                     track(p.in.trap, 1, 2),
                     track(p.in.angles, 2, 1),
                     record.spread ? 1 : kForwardUnits};
  const bool aligned = is_aligned(p.in.v) && is_aligned(p.in.z);
  const Rows v = aligned ? p.in.v : Rows{}, z = aligned && Outputs ? p.in.z : Rows{};
  const cudaError_t error = encode_value_maps(p, {{sweep.v_map, v}, {sweep.z_map, z}, {sweep.y_map, sweep.y}});
  if (error != cudaSuccess) return error;
  const auto start = [&](auto config) {
    using C = decltype(config);
    const int64_t blocks = int64_t{segments} * forward_blocks(p, sweep.block_units);
    return launch_sweep<forward_kernel<C, Outputs>, ForwardShared<C, Outputs>>(blocks, p, sweep, stream);
  };
  return with_sizes(p, [&](auto config) { return aligned ? start(config) : start(Unaligned<decltype(config)>{}); });
}

}  // namespace

cudaError_t carry(const Problem& p, const CarrySweep& sweep, bool, cudaStream_t stream) {
  return run<false>(p, {sweep.carry}, handing_parts(sweep.carry), stream);
}

cudaError_t outputs(const Problem& p, const OutputSweep& sweep, cudaStream_t stream) {
  return run<true>(p, sweep, sweep.carry.cut.segments, stream);
}

}  // namespace mamba3::sm90
