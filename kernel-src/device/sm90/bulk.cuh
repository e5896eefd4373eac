// Hopper's bulk copies between global and shared memory, and the barrier that counts arrivals and their bytes.
//
// The copies belong to the async proxy. Before one starts, each thread that has loaded from its tile or stored to it
// must fence, and then all must pass a barrier. Kernels therefore start them only through KeyFetcher::refill, or after
// a Signal that their tile's users `release`.
#pragma once

#include "device/ptx.cuh"
#include "device/sm90/tensor_map.h"

namespace mamba3::bulk {

// True in one lane of the warp.
MAMBA3_DEVICE bool elect() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

MAMBA3_DEVICE void init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives, and announces the bytes of the copies that this thread starts next.
MAMBA3_DEVICE void expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

MAMBA3_DEVICE void arrive_if(bool wanted, uint32_t barrier) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
               "r"(int{wanted})
               : "memory");
}

// Arrives once the copies that this thread has started with copy_async are complete.
MAMBA3_DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

MAMBA3_DEVICE void wait(uint32_t barrier, int parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

MAMBA3_DEVICE void copy(uint32_t target, const void* source, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

MAMBA3_DEVICE void copy_box(uint32_t target, const TensorMap& map, int column, int token, int head, int batch,
                            uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, 0, %4, %5}], "
      "[%6];" ::"r"(target),
      "l"(&map), "r"(column), "r"(token), "r"(head), "r"(batch), "r"(barrier)
      : "memory");
}

MAMBA3_DEVICE void store_box(uint32_t source, const TensorMap& map, int column, int token, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, 0, %4, %5}], [%0];" ::"r"(source),
               "l"(&map), "r"(column), "r"(token), "r"(head), "r"(batch)
               : "memory");
}

MAMBA3_DEVICE void store(void* target, uint32_t source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(source), "r"(bytes)
               : "memory");
}

MAMBA3_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// These wait until the stores that this thread has committed have read their tiles, or are complete.
MAMBA3_DEVICE void await_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
MAMBA3_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Brings a box to L2.
MAMBA3_DEVICE void prefetch_box(const TensorMap& map, int column, int token, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, 0, %3, %4}];" ::"l"(&map), "r"(column),
               "r"(token), "r"(head), "r"(batch));
}

}  // namespace mamba3::bulk
