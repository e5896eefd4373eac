// kernel-src/device/sm90/bulk.cuh for the emulator. A copy fills its target with NaN when it starts, and moves its data
// as late as it may: a load when a wait on its barrier ends, and a store when its thread waits for it.
#pragma once

#include <map>
#include <vector>

#include "device/ptx.cuh"
#include "device/sm90/tensor_map.h"

namespace mamba3::bulk {

using Copies = std::vector<std::function<void()>>;

struct Barrier {
  int arrivals, missing, bytes, parity;
  Copies loads;
};

inline std::map<uint32_t, Barrier> barriers;
inline std::map<unsigned, Copies> stores;  // of each thread

inline Copies& own_stores() { return stores[threadIdx.y * blockDim.x + threadIdx.x]; }
inline bool elect() { return threadIdx.x % 32 == 0; }
inline void init(uint32_t barrier, int arrivals) { barriers[barrier] = {arrivals, arrivals}; }

inline void finish(Copies& copies) {
  for (const auto& copy : copies) copy();
  copies.clear();
}

inline void settle(Barrier& own) {
  if (own.missing == 0 && own.bytes == 0) finish(own.loads), own.missing = own.arrivals, own.parity ^= 1;
}

inline void arrive_if(bool wanted, uint32_t barrier) {
  if (!wanted) return;
  Barrier& own = barriers.at(barrier);
  settle(own);
  emulator::require(--own.missing >= 0, "an arrival came before the last step's copies had started");
}

inline void expect(uint32_t barrier, int bytes) { arrive_if(true, barrier), barriers.at(barrier).bytes += bytes; }
inline void arrive_after_copies(uint32_t barrier) { await_copies(), arrive_if(true, barrier); }

inline void wait(uint32_t barrier, int parity) {
  Barrier& own = barriers.at(barrier);
  emulator::await([&] { return settle(own), own.parity != parity; });
}

inline void start_load(uint32_t target, int bytes, uint32_t barrier, std::function<void()> load) {
  emulator::shared_at(target + bytes - 16, 16);
  std::memset(emulator::shared_at(target, 16), 0xff, bytes);
  barriers.at(barrier).bytes -= bytes, barriers.at(barrier).loads.push_back(std::move(load));
}

inline void copy(uint32_t target, const void* source, int bytes, uint32_t barrier) {
  emulator::require((reinterpret_cast<uintptr_t>(source) | bytes) % 16 == 0, "misaligned bulk copy");
  start_load(target, bytes, barrier, [=] { std::memcpy(emulator::shared + target, source, bytes); });
}

// Calls body(in shared memory, in global memory or null outside the tensor) for each 16 bytes of a box.
template <class Body>
void for_box(uint32_t tile, const TensorMap& map, int column, int token, int head, int batch, Body body) {
  const Rows& t = map.rows;
  for (int row = 0; row < map.box[1] * map.box[2]; ++row) {
    const int64_t position = token + row % map.box[1], rank = row / map.box[1];
    char* own = t.data + batch * t.batch + head * t.head + position * t.token + rank * t.rank + 2 * column;
    for (int piece = 0; piece < 8; ++piece) {
      const bool inside = column + 8 * piece < map.sizes[0] && position < map.sizes[1] && rank < map.sizes[2];
      body(emulator::shared + tile + 128 * row + 16 * (piece ^ row % 8), inside ? own + 16 * piece : nullptr);
    }
  }
}

inline void copy_box(uint32_t target, const TensorMap& map, int column, int token, int head, int batch,
                     uint32_t barrier) {
  emulator::require(target % 1024 == 0, "misaligned box");
  start_load(target, 128 * map.box[1] * map.box[2], barrier, [=, &map] {
    for_box(target, map, column, token, head, batch, [](void* piece, const void* source) {
      source ? std::memcpy(piece, source, 16) : std::memset(piece, 0, 16);
    });
  });
}

inline void store_box(uint32_t source, const TensorMap& map, int column, int token, int head, int batch) {
  own_stores().push_back([=, &map] {
    for_box(source, map, column, token, head, batch, [](const void* piece, void* target) {
      if (target) std::memcpy(target, piece, 16);
    });
  });
}

inline void store(void* target, uint32_t source, int bytes) {
  own_stores().push_back([=] { std::memcpy(target, emulator::shared + source, bytes); });
}

inline void commit_stores() {}
inline void await_reads() { finish(own_stores()); }
inline void await_stores() { finish(own_stores()); }
inline void prefetch_box(const TensorMap&, int, int, int, int) {}

}  // namespace mamba3::bulk
