// Hopper's forward sweep and its carry. shared.cuh shows how the warps work together.
#pragma once

#include "device/dependent_launch.cuh"
#include "scan/sm90/forward/consumer.cuh"
#include "scan/sm90/forward/key_warp.cuh"
#include "scan/sm90/forward/producer.cuh"
#include "scan/sm90/forward/value_warp.cuh"

namespace mamba3::sm90 {

// For each thread. Two consumers, the producer and the single warps have 512 together.
struct Registers {
  int consumer, single;

  constexpr int producer() const { return 512 - 2 * consumer - single; }
};

template <class C, bool Outputs>
constexpr Registers forward_registers() {
  if (!Outputs) return {160, 64};
  if (C::kMamba2) return {216, 56};
  if (C::kPanels == 1 && C::R < 4) return {160, 64};
  // At R = 4 the key warps, and at R = 1 the producer, gain more from further registers than the consumers lose.
  if (C::R == 4 && !kUnaligned<C>) return {168, 56};
  if (C::R == 1 && !kUnaligned<C>) return {168, 48};
  return {176, 48};
}

template <class C, bool Outputs>
__global__ void __launch_bounds__(warpgroups::kSize* warpgroups::kCount, 1)
    forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ ForwardSweep sweep) {
#ifdef MAMBA3_WARPGROUPS
  await_primary();
  constexpr Registers kRegisters = forward_registers<C, Outputs>();
  auto& shared = shared_memory<ForwardShared<C, Outputs>>();
  const int each = sweep.block_units, blocks = forward_blocks(p, each);
  const int group_units = p.units / p.G, group_blocks = blocks / p.G;
  const int segment = blockIdx.x / blocks, nth = blockIdx.x % blocks;
  const int in_group = nth % group_blocks * each, first = nth / group_blocks * group_units + in_group;
  const int units = min(each, group_units - in_group);
  const Span span = Outputs ? segment_span(p, sweep.carry.cut, segment) : handed_span<false>(p, sweep.carry, segment);
  const ForwardBlock<C, Outputs> block{p, sweep, shared, segment, first, first + units - 1, span};
  const int role = warpgroups::index(), own_warp = __shfl_sync(kAllLanes, warp(), 0);
  if (block.steps() == 0) {
    if (!Outputs && role < units && threadIdx.x == 0)
      sweep.carry.links[block.slot(segment, block.unit(role))] = {Link::kNothing, 0};
    return;
  }
  if (role == 0 && threadIdx.x == 0) shared.init(units);
  __syncthreads();  // publishes the signals

  if (role < kForwardUnits) {
    warpgroups::take_registers<kRegisters.consumer>();
    if (role < units) Consumer<C, Outputs>{block, role, own_warp}.run();
  } else if (role == kForwardUnits) {
    warpgroups::take_registers<kRegisters.producer()>();
    if constexpr (!C::kMamba2) Producer<C, Outputs>{block}.run();
  } else {
    warpgroups::take_registers<kRegisters.single>();
    if (own_warp % kForwardUnits >= units) return;
    if (own_warp < kForwardUnits) {
      KeyWarp<C, Outputs>{block, own_warp}.run();
    } else {
      ValueWarp<C, Outputs>{block, own_warp - kForwardUnits}.run();
    }
  }
#endif
}

}  // namespace mamba3::sm90
