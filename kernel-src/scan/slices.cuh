// Each slice's sum of dq or dk, in bfloat16 or for float32 in that, as the gradient sweeps write it and sum_slices
// reads it.
//
// It keeps the order of the registers, where a thread has two adjacent tokens. Each two have a slot; each sequence
// starts a new one. Each warp of a sweep has a plane of slots, and a slot holds (panel, rank / 2, g, rank % 2, side),
// or in float32 (rank, g, side).
#pragma once

#include "scan/stages.h"
#include "scan/sweeps/layout.cuh"

namespace mamba3 {

// A unit's slice, and its turn in that.
struct SlicePlace {
  int slice, turn;
  bool last;

  MAMBA3_DEVICE SlicePlace(const Problem& p, const Slicing& slicing, const Unit& unit) {
    const int group_units = p.units / p.G, in_group = unit.index % group_units;
    slice = unit.group * slicing.per_group + in_group / slicing.length, turn = in_group % slicing.length;
    last = turn + 1 == slicing.length || in_group + 1 == group_units;
  }
};

// Where a chunk's first slot lies in a plane.
MAMBA3_DEVICE int64_t slice_slot(const Problem& p, const Chunk& chunk) {
  return int64_t{static_cast<unsigned>(first_token(p, chunk) + chunk.sequence) / 2} * (p.tiles * 8 * p.ranks);
}

MAMBA3_DEVICE uint2* slice_plane(const Problem& p, uint2* dkeys, const Slicing& slicing, int slice, int plane,
                                 const Chunk& chunk) {
  return dkeys + (int64_t{slice} * slicing.planes + plane) * plane_size(p) + slice_slot(p, chunk);
}

// One panel of one chunk of a plane.
template <class C, bool = C::kWide>
class SliceSum {
 public:
  using Share = Fragment;

  static MAMBA3_DEVICE Share round(const Accumulator& sums) { return pack(sums); }
  static MAMBA3_DEVICE Accumulator numbers(const Share& share) { return unpack(share); }

  MAMBA3_DEVICE SliceSum(uint2* plane, int panel)
      : first_(plane + (lane_column() * kSlot + 8 * C::R * panel + kRanks * lane_row())) {}

  // Zeros for the words from `tokens` on.
  MAMBA3_DEVICE Fragment load(int tokens) const {
    Fragment sum{};
    each(tokens, [&](bool exists, const uint2* address, int j) {
      if constexpr (kRanks == 1) {
        const uint2 one = load_if(exists, address);
        sum.at(j, 0) = one.x, sum.at(j, 1) = one.y;
      } else {
        const uint4 two = load_if(exists, reinterpret_cast<const uint4*>(address));
        sum.at(j, 0) = two.x, sum.at(j, 1) = two.y, sum.at(j + C::kTokenGroups, 0) = two.z,
                  sum.at(j + C::kTokenGroups, 1) = two.w;
      }
    });
    return sum;
  }

  // Stores `sum`, or `adds` it to what is there.
  MAMBA3_DEVICE void put(int tokens, bool adds, Fragment sum) const {
#ifdef MAMBA3_ADDS_IN_MEMORY
    each_word(tokens, sum, [&](bool exists, auto* address, auto x) {
      store_if(exists && !adds, address, x), add_if(Bf16{}, exists && adds, address, x);
    });
#else
    const Fragment earlier = load(adds ? tokens : 0);
#pragma unroll
    for (int i = 0; i < 16; ++i) sum.x[i] = Bf16::add(sum.x[i], earlier.x[i]);
    each_word(tokens, sum, [&](bool exists, auto* address, auto x) { store_if(exists, address, x); });
#endif
  }

 private:
  static constexpr int kRanks = C::R == 1 ? 1 : 2;  // that a thread moves at once
  static constexpr int kSlot = C::kPanels * 8 * C::R;

  template <class Body>
  MAMBA3_DEVICE void each(int tokens, Body body) const {
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) {
#pragma unroll
      for (int r = 0; r < C::R; r += kRanks) {
        body(8 * k < tokens - 2 * lane_column(), first_ + 4 * k * kSlot + 8 * r, r * C::kTokenGroups + k);
      }
    }
  }

  template <class Body>
  MAMBA3_DEVICE void each_word(int tokens, const Fragment& sum, Body body) const {
    each(tokens, [&](bool exists, uint2* address, int j) {
      if constexpr (kRanks == 1) {
        body(exists, address, uint2{sum.at(j, 0), sum.at(j, 1)});
      } else {
        body(exists, reinterpret_cast<uint4*>(address),
             uint4{sum.at(j, 0), sum.at(j, 1), sum.at(j + C::kTokenGroups, 0), sum.at(j + C::kTokenGroups, 1)});
      }
    });
  }

  uint2* first_;
};

template <class C>
class SliceSum<C, true> {
 public:
  using Share = Accumulator;

  static MAMBA3_DEVICE Share round(const Accumulator& sums) { return sums; }
  static MAMBA3_DEVICE Accumulator numbers(const Share& share) { return share; }

  MAMBA3_DEVICE SliceSum(uint2* plane, int)
      : first_(reinterpret_cast<uint4*>(plane) + (lane_column() * kSlot + lane_row())) {}

  MAMBA3_DEVICE Share load(int tokens) const {
    Share sum;
    each(tokens, [&](bool exists, const uint4* address, int j) { from_bits(load_if(exists, address), sum.x + 4 * j); });
    return sum;
  }

  MAMBA3_DEVICE void put(int tokens, bool adds, Share sum) const {
#ifdef MAMBA3_ADDS_IN_MEMORY
    each(tokens, [&](bool exists, uint4* address, int j) {
      const uint4 x = to_bits(sum.x + 4 * j);
      store_if(exists && !adds, address, x), add_if(F32{}, exists && adds, address, x);
    });
#else
    add_elements(sum, load(adds ? tokens : 0));
    each(tokens, [&](bool exists, uint4* address, int j) { store_if(exists, address, to_bits(sum.x + 4 * j)); });
#endif
  }

 private:
  static constexpr int kSlot = 8 * C::R;

  template <class Body>
  MAMBA3_DEVICE void each(int tokens, Body body) const {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int r = j / C::kTokenGroups, k = j % C::kTokenGroups;
      body(8 * k < tokens - 2 * lane_column(), first_ + 4 * k * kSlot + 8 * r, j);
    }
  }

  uint4* first_;
};

}  // namespace mamba3
