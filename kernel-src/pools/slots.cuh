// From a sequence to its slot in a pool.
#pragma once

#include "device/values.cuh"
#include "pools.h"

namespace mamba3 {

constexpr int64_t kPadding = -1;

MAMBA3_DEVICE int64_t slot_of(const Slots& slots, int sequence, int j = 0) {
  const int64_t slot = slots.indices.data ? read(slots.indices, sequence, j) : sequence;
  return slot >= 0 && slot < slots.count && slot != slots.null ? slot : kPadding;
}

}  // namespace mamba3
