// From a sequence to its slot in a pool.
#pragma once

#include "device/values.cuh"
#include "pools.h"

namespace mamba3 {

constexpr int64_t kPadding = -1;

MAMBA3_DEVICE int64_t slot_of(const Slots& slots, int sequence) {
  const int64_t slot = slots.indices.data ? read(slots.indices, sequence) : sequence;
  return slot >= 0 && slot < slots.count ? slot : kPadding;
}

}  // namespace mamba3
