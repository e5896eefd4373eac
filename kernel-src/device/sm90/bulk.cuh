// Hopper's bulk copies from global to shared memory, and the barrier that counts their bytes.
//
// The copies belong to the async proxy. Before one starts, each thread that has loaded from its target or stored to it
// must fence, and then all must pass a barrier. Kernels therefore start them only through KeyFetcher::refill.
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

}  // namespace mamba3::bulk
