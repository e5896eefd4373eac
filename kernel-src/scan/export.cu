// From the register order of a carried state to the caller's layout. A thread block takes one unit of one row.
#include "device/launch.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3 {
namespace {

template <class C>
__global__ void __launch_bounds__(kThreads)
    export_kernel(const __grid_constant__ Problem p, const __grid_constant__ Carry carry, bool reverse, float* ssm) {
  const Unit unit(p, blockIdx.x % p.units, C::kWide);
  const int row = blockIdx.x / p.units;
  Carried<C> state;
  state.load(p, carry, row * carry.cut.length + (reverse ? 0 : carry.cut.length - 1), unit);
  state.store(p, ssm, row, unit);
}

}  // namespace

cudaError_t export_carry(const Problem& p, const Carry& carry, bool reverse, float* ssm, cudaStream_t stream) {
  const auto run = [&](auto config) {
    return launch(export_kernel<decltype(config)>, int64_t{p.B} * p.units, kThreads, 0, stream, p, carry, reverse, ssm);
  };
  return p.wide ? with_config<F32, 1>(p, run) : with_config<Bf16, 1>(p, run);
}

}  // namespace mamba3
