// kernel-src/device/copy_groups.cuh for the emulator. A copy's target holds NaN until its own group is awaited.
#pragma once

#include <deque>
#include <vector>

#include "device/ptx.cuh"

namespace mamba3 {

struct CopyGroups {
  struct Copy {
    unsigned char* target;
    const void* source;
  };
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> committed;
};

inline CopyGroups copy_groups[1024];  // of each thread, which must await them all before it exits

inline uint64_t evict_first_policy() { return 0; }

inline void copy_in_group(uint32_t target, const void* source, bool valid, uint64_t) {
  if (valid && reinterpret_cast<uintptr_t>(source) % 16) std::abort();
  std::memset(emulator::shared_at(target, 16), 0xff, 16);
  copy_groups[threadIdx.x].open.push_back({emulator::shared + target, valid ? source : nullptr});
}

inline void commit_group() {
  CopyGroups& own = copy_groups[threadIdx.x];
  own.committed.emplace_back().swap(own.open);
}

template <int Pending>
void await_groups() {
  for (auto& groups = copy_groups[threadIdx.x].committed; groups.size() > Pending; groups.pop_front()) {
    for (const auto [target, source] : groups.front())
      source ? std::memcpy(target, source, 16) : std::memset(target, 0, 16);
  }
}

inline void prefetch_range_to_l2(const void* start, int bytes) {
  if (bytes <= 0 || (reinterpret_cast<uintptr_t>(start) | bytes) % 16) std::abort();
}

}  // namespace mamba3
