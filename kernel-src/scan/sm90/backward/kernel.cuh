// Hopper's fused gradient sweep. shared.cuh shows how the warps work together.
#pragma once

#include "device/dependent_launch.cuh"
#include "scan/sm90/backward/key_warpgroup.cuh"
#include "scan/sm90/backward/single_warps.cuh"
#include "scan/sm90/backward/value_warpgroup.cuh"

namespace mamba3::sm90 {

// There is a slot for every block that can run at once, and a block leaves its own before it ends. So the one of this
// multiprocessor is nearly always free.
MAMBA3_DEVICE int take_slot(const FusedSweep& sweep) {
  if (static_cast<int>(gridDim.x) <= sweep.slots) return blockIdx.x;
  int slot = warpgroups::multiprocessor() % sweep.slots;
  while (!warpgroups::try_lock(sweep.taken + slot)) slot = (slot + 1) % sweep.slots;
  return slot;
}

template <class C>
__global__ void __launch_bounds__(warpgroups::kSize* warpgroups::kCount, 1)
    backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ BackwardSweep sweep) {
#ifdef MAMBA3_WARPGROUPS
  await_primary();
  start_dependents();
  // Registers a thread. The three warpgroups and the single warps have 512 together.
  constexpr int kKeys = 160, kValues = 160, kSingle = 512 - 2 * kKeys - kValues;
  auto& shared = shared_memory<BackwardShared<C>>();
  const int role = warpgroups::index();
  if (role == 0 && threadIdx.x == 0) {
    shared.init();
    shared.slot = take_slot(sweep);  // first, so that a block that others wait for never waits for a slot
    shared.ticket = atomicAdd(sweep.queries.turns, 1);
  }
  __syncthreads();  // publishes the signals, the slot and the ticket

  const int ticket = __shfl_sync(kAllLanes, shared.ticket, 0), segment = ticket / p.units;
  const Unit unit = unit_in_order(p, ticket % p.units);
  const SlicePlace place(p, sweep.keys.slicing, unit);
  const BackwardBlock<C> block{p,
                               sweep,
                               shared,
                               segment,
                               unit.index,
                               place.slice,
                               place.turn,
                               segment_span(p, sweep.keys.carry.cut, segment),
                               __shfl_sync(kAllLanes, warp(), 0),
                               __shfl_sync(kAllLanes, shared.slot, 0)};
  if (role == 3) {
    warpgroups::take_registers<kSingle>();
    return block.own_warp < kSupplies ? Supplier<C>{block}.run() : take_turns(block);
  }

  if (role < 2) shared.bias[role].fill(p, static_cast<Key>(role), unit.head);
  if (role < 2 && !C::kMamba2 && !block.has_pairs()) store<kTransposed>(block.keys(role, {}).panel[0], Fragment{});
  if (role == 2) shared.factors.fill(p, unit);
  block.publish_operands();  // publishes the parameters
  if (role < 2) {
    warpgroups::take_registers<kKeys>();
    KeyWarpgroup<C>{block, role}.run();
  } else {
    warpgroups::take_registers<kValues>();
    ValueWarpgroup<C>{block}.run();
  }
#endif
}

}  // namespace mamba3::sm90
