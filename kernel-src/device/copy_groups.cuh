// Asynchronous copies that are awaited a group at a time, for a stream of data that is read once.
#pragma once

#include "device/ptx.cuh"

namespace mamba3 {

// L2 drops what is read under this policy before anything else.
MAMBA3_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Starts a copy of 16 bytes, or of 16 zeros without touching `source`.
MAMBA3_DEVICE void copy_in_group(uint32_t target, const void* source, bool valid, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

// Makes a group of this thread's copies since the last group. It may be empty.
MAMBA3_DEVICE void commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `Pending` groups. Other threads see them after the next barrier.
template <int Pending>
MAMBA3_DEVICE void await_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Asks L2 for a range whose start and size are multiples of 16 bytes. Before sm_90 it does nothing.
MAMBA3_DEVICE void prefetch_range_to_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

}  // namespace mamba3
