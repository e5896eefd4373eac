// One panel of a state or of its gradient, held transposed: a thread's rows are the two sides of its pair. These are
// the ways between that and global memory.
#pragma once

#include "device/sm90/bulk.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3::sm90 {

template <class C>
class TransposedPanel {
 public:
  MAMBA3_DEVICE TransposedPanel(const Problem& p, const Unit& unit, int panel)
      : p_(p), unit_(unit.afresh()), panel_(panel), thread_(opaque(threadIdx.x)) {}

  // ---- The caller's (n, H, P, N). A null pointer, or kNoRow, stands for zeros.

  MAMBA3_DEVICE Accumulator load(const float* ssm, int row) const {
    Accumulator state{};
    if (ssm && row != kNoRow) each(ssm, row, state, [](const float* address, float& x) { x = *address; });
    return state;
  }

  MAMBA3_DEVICE void store(float* ssm, int row, Accumulator& state) const {
    if (row != kNoRow) each(ssm, row, state, [](float* address, float x) { *address = x; });
  }

  // The state that enters a sequence: the initial one, and the share of the first step that its key is still owed.
  MAMBA3_DEVICE Accumulator open(const Chunk& chunk) const {
    const State& initial = p_.in.initial;
    const int row = entering_row<false>(p_, chunk), head = unit_.head;
    Accumulator state = load(initial.ssm, row);
    if (C::kMamba2 || !initial.ssm || row == kNoRow) return state;
    const float owed = owed_weight(p_, chunk, head);
#pragma unroll 1
    for (int i = 0; i < 2 * p_.R; ++i) {
      const int r = i / 2, column = unit_.first_column + i % 2 * 32 + thread_ % 32;
      const float own =
          column < p_.P ? owed * read(initial.v, row, head, column) * read_or(1, p_.in.mimo_v, head, r, column) : 0;
      float key[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) key[h] = has_pair() ? read(initial.k, row, r, head, key_column(h)) : 0;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const float x = __shfl_sync(kAllLanes, own, n / 2 * 8 + thread_ % 4 * 2 + n % 2);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          if (i % 2 == 0) state.at(n / 2, h, n % 2) += x * key[h];
          if (i % 2 == 1) state.at(4 + n / 2, h, n % 2) += x * key[h];
        }
      }
    }
    return state;
  }

  // ---- A checkpoint: see checkpoints.h

  // In two steps, so that other work can lie between them.
  MAMBA3_DEVICE Fragment request(const uint4* checkpoint) const {
    const int w = thread_ / 32;
    Fragment words;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint4* piece = checkpoint + checkpoint_piece(panel_, w / 2, 8 * j + thread_ % 32 / 4, thread_ % 4);
      const uint2 sides = reinterpret_cast<const uint2*>(piece)[w % 2];
      words.at(j, 0) = sides.x, words.at(j, 1) = sides.y;
    }
    return words;
  }

  static MAMBA3_DEVICE Accumulator receive(Fragment words) {
#pragma unroll
    for (uint32_t& word : words.x) word = transpose_matrix(word);
    return unpack(words);
  }

  // ---- What the tile sweeps' carry hands on, in the order of their registers: see Unit::column

  MAMBA3_DEVICE Accumulator load(const Carry& carry, int part) const {
    const int w = thread_ / 32, g = thread_ % 32 / 4, c = thread_ % 4;
    const float* panel =
        carry.states + ((int64_t{part} * p_.units + unit_.index) * C::kPanels + panel_) * kTile * kTile;
    const float* own = panel + (2 * w * kThreads + c / 2 * 8 + g / 2) * 4 + c % 2 * 2 + g % 2;
    Accumulator state;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int j = i / 4, h = i / 2 % 2, e = i % 2;
      state.at(j, h, e) = own[(h * kThreads + 16 * j + 4 * e) * 4];
    }
    return state;
  }

 private:
  MAMBA3_DEVICE int pair() const { return kPanelPairs * panel_ + thread_ / 4; }
  MAMBA3_DEVICE bool has_pair() const { return pair() < p_.pairs; }

  MAMBA3_DEVICE int key_column(int side) const {
    return C::kMamba2 ? pair() / 8 * 16 + 8 * side + pair() % 8 : pair_column(p_, pair(), side);
  }

  template <class Float, class Body>
  MAMBA3_DEVICE void each(Float* ssm, int row, Accumulator& state, Body body) const {
    const int first = unit_.first_column + thread_ % 4 * 2, columns = has_pair() ? p_.P - first : 0;
    Float* own = head_ssm(p_, ssm, row, unit_.head) + first * p_.N;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int j = i / 4, h = i / 2 % 2, e = i % 2;
      if (8 * j < columns) body(own + (8 * j + e) * p_.N + key_column(h), state.at(j, h, e));
    }
  }

  const Problem& p_;
  const Unit unit_;
  const int panel_, thread_;
};

// The states that enter a subinterval's chunks, which pass between their tiles and the block's slot. One thread of a
// warpgroup moves them.
template <class C>
class ReplayedStates {
 public:
  MAMBA3_DEVICE ReplayedStates(const Problem& p, const FusedSweep& sweep, int slot, bool wanted)
      : first_(reinterpret_cast<Keys<C>*>(sweep.states) + int64_t{slot} * replayed_states(p)), wanted_(wanted) {}

  // The tiles have been published.
  MAMBA3_DEVICE void store(int nth, const Keys<C>& state) const {
    move([&] { bulk::store(first_ + nth, shared_address(&state), sizeof state), bulk::commit_stores(); });
  }

  // A barrier after this frees the tiles.
  MAMBA3_DEVICE void await_stores() const {
    if (wanted_) bulk::await_reads();
  }

  // One arrival, with that state if it is `stored`.
  MAMBA3_DEVICE void fetch(int nth, bool stored, Keys<C>& state, uint32_t barrier) const {
    move([&] {
      bulk::await_stores();
      bulk::expect(barrier, stored ? sizeof state : 0);
      if (stored) bulk::copy(shared_address(&state), first_ + nth, sizeof state, barrier);
    });
  }

 private:
  // Unless the warp is seen to converge again, the compiler keeps the loop's addresses out of uniform registers.
  template <class Body>
  MAMBA3_DEVICE void move(Body body) const {
    if (wanted_) {
      if (bulk::elect()) body();
    }
    __syncwarp();
  }

  Keys<C>* const first_;
  const bool wanted_;  // in this warp
};

}  // namespace mamba3::sm90
