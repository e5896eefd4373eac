// The units of a slice run at once, each in a thread block of its own, and add their dq or dk into one buffer. So that
// the sum has the same bits on every run, they take turns at each chunk: a unit adds once the one before it has.
//
// Blocks get their units by ticket, in the order in which they start. The block that one waits for is therefore always
// running, however few the card holds at once.
#pragma once

#include "device/warp.cuh"
#include "scan/problem.h"

namespace mamba3 {

// In shared memory.
class Turns {
 public:
  // `counters` has the next ticket, and then for each ticket the number of chunks that its block has added.
  MAMBA3_DEVICE int draw_ticket(int* counters) {
    if (threadIdx.x == 0) ticket_ = atomicAdd(counters, 1);
    __syncthreads();  // publishes the ticket
    return __shfl_sync(kAllLanes, ticket_, 0);
  }

  // A barrier follows this.
  MAMBA3_DEVICE void join(int* counters, bool first, bool last) {
    int* const own = counters + 1 + ticket_;
    if (threadIdx.x == 0) earlier_ = first ? nullptr : own - 1, own_ = last ? nullptr : own;
  }

  // A barrier lies between this and the additions of that many chunks. Both calls stall their warp for a trip to L2, so
  // they are made while products run.
  MAMBA3_DEVICE void await(int chunks) const { acquire_if(warp() == 1 && earlier_, earlier_, chunks); }

  // A barrier lies between the additions of that many chunks and this.
  MAMBA3_DEVICE void pass(int chunks) const { release_if(threadIdx.x == 0 && own_, own_, chunks); }

 private:
  const int* earlier_;
  int* own_;
  int ticket_;
};

}  // namespace mamba3
