// How warps with different jobs hand buffers to each other on Hopper.
#pragma once

#include "device/sm90/bulk.cuh"
#include "device/tile.cuh"

namespace mamba3 {

// An event that happens once in each step of a loop, when its arrivals and its bulk copies are complete. It lives in
// shared memory. No arrival for a step may come before all waits for the one `Stages` earlier have ended.
template <int Stages>
class Signal {
 public:
  // By one thread, before a barrier of the block.
  MAMBA3_DEVICE void init(int arrivals) {
#pragma unroll
    for (int i = 0; i < Stages; ++i) bulk::init(at(i), arrivals);
  }

  MAMBA3_DEVICE uint32_t at(int step) const { return shared_address(barriers_ + step % unsigned{Stages}); }

  MAMBA3_DEVICE void await(int step) const { bulk::wait(at(step), step / unsigned{Stages} & 1); }

  // For the step that last used this one's stage, if there was one.
  MAMBA3_DEVICE void await_earlier(int step) const { bulk::wait(at(step), ~(step / unsigned{Stages}) & 1); }

  // One arrival for the warp.
  MAMBA3_DEVICE void arrive(int step) const {
    __syncwarp();
    bulk::arrive_if(lane() == 0, at(step));
  }

  // The same, from a warp that has loaded or stored a tile which a product or a bulk copy uses next.
  MAMBA3_DEVICE void release(int step) const {
    fence_tiles();
    arrive(step);
  }

  // One arrival for the warpgroup, which has just passed a barrier.
  MAMBA3_DEVICE void arrive_for_all(int step) const { bulk::arrive_if(threadIdx.x == 0, at(step)); }

 private:
  uint64_t barriers_[Stages];
};

}  // namespace mamba3
