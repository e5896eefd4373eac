// What the warps of the forward sweep hand to each other. A thread block takes two units of one group. If it has
// only one, the other's three jobs are left out.
//
//   key warps (2)      q, k, phases ->  producer  Q, K ->  consumers (2)  y ->  value warps (2)
//   value warps (2)    v, z, weights ------------------->  consumers (2)
//
// A step is one chunk. Without `Outputs` the sweep is a carry: it takes neither q nor z, and finds only the state.
#pragma once

#include "scan/sm90/mask.cuh"
#include "scan/sm90/sweeps.h"
#include "scan/sm90/unaligned_values.cuh"

namespace mamba3::sm90 {

// A tensor of float32 or bfloat16 with a number for each token, or for angles each token and pair. Strides are in
// bytes.
struct Track {
  const char* data;
  int64_t batch, head, pair;
  int token;
  int wide;  // 1 for float32
};

struct ForwardSweep : OutputSweep {
  Track adt, dt, trap, angles;
  int block_units;
  TensorMap v_map, z_map, y_map;  // the first two only if both are aligned
};

// How many passes a warp needs for a chunk's tokens, with one token to a lane.
template <class C>
constexpr int kPasses = (C::T + 31) / 32;

template <class C>
struct ForwardStep {
  Weights<C> weights;
  int bits;                      // the chunk's
  Skipped v_skipped, z_skipped;  // for unaligned rows
};

// A chunk's phases as a key warp leaves them, in 2^-16 turns rounded down. A lane has 16 tokens of one pair.
template <class C>
struct WarpPhases {
  static constexpr int kEach = 16, kParts = C::T / kEach, kPairs = 32 / kParts;

  // Whether those are all pairs that have angles.
  static MAMBA3_DEVICE bool suffice(const Problem& p) { return kParts == 1 || p.Na <= kPairs; }

  uint4 tokens[C::kTokenGroups][kPairs];  // eight each
  float poison[32];
};

template <class C, bool Outputs>
struct ForwardShared {
  static constexpr int kKeys = Outputs ? 2 : 1;  // q and k, or k alone
  // A carry's steps are shorter than a trip to memory. Mamba-2's keys are used where they were fetched.
  static constexpr int kFetchStages = C::kMamba2  ? 4
                                      : Outputs   ? 1
                                      : C::R == 1 ? 2
                                                  : 4,
                       kPreparedStages = C::kMamba2 ? kFetchStages : 2;
  static constexpr int kValueStages = Outputs ? 1 : C::R == 1 && !C::kMamba2 ? 2 : 4, kSteps = 2 * kValueStages;

  using Fetched = std::conditional_t<kUnaligned<C>, UnalignedTile<C>, ValueTile<C>>;

  struct OfUnit {
    ForwardStep<C> steps[kSteps];
    // Twice the stages, since the turns are read after the keys, and the phases are written before them.
    alignas(16) float turns[2 * kFetchStages][32 * kPasses<C>];
    WarpPhases<C> phases[C::kMamba2 ? 1 : 2 * kFetchStages];
    Bias<C> bias[kKeys];
    Factors<C> factors;
    Signal<kValueStages> v_fetched, v_read;  // the first also hands over the step
    Signal<1> z_fetched, y_staged;           // the second also frees the step, and A
    Signal<1> v_landed;
  };

  Keys<C> fetched[kFetchStages + (C::kMamba2 ? 0 : kPreparedStages * kForwardUnits)][kKeys];  // then the prepared ones
  Fetched v[kForwardUnits][kValueStages], z[kForwardUnits];
  Tile A[Outputs ? kForwardUnits : 1];  // a carry has no use for it, and needs the room
  OfUnit units[kForwardUnits];
  Signal<1> keys_landed;
  Signal<kFetchStages> keys_fetched, keys_read;  // with the turns and the phases
  Signal<kPreparedStages> keys_prepared, keys_used;

  MAMBA3_DEVICE auto& raw(int step) { return fetched[step % unsigned{kFetchStages}]; }

  MAMBA3_DEVICE WarpPhases<C>& phases(int step, int unit) {
    return units[unit].phases[step % unsigned{2 * kFetchStages}];
  }

  MAMBA3_DEVICE ForwardStep<C>& record(int step, int unit) { return units[unit].steps[step % unsigned{kSteps}]; }

  // It takes the place of z.
  MAMBA3_DEVICE ValueTile<C>& y(int unit) { return reinterpret_cast<ValueTile<C>&>(z[unit]); }

  // Each token's step of an angle whose tanh is 1: half of dt, in 2^-32 turns. Past the sequence's end it is zero.
  MAMBA3_DEVICE float* turns(int step, int unit) { return units[unit].turns[step % unsigned{2 * kFetchStages}]; }

  MAMBA3_DEVICE auto& prepared(int step, int unit) {
    return C::kMamba2 ? raw(step) : fetched[kFetchStages + step % unsigned{kPreparedStages} * kForwardUnits + unit];
  }

  // Mamba-2 has no producer.
  MAMBA3_DEVICE void await_prepared(int step) const {
    C::kMamba2 ? keys_fetched.await(step) : keys_prepared.await(step);
  }

  MAMBA3_DEVICE void init(int own_units) {
    keys_fetched.init(C::kMamba2 ? 1 : 1 + own_units), keys_read.init(kWarps), keys_landed.init(1);
    keys_prepared.init(kWarps), keys_used.init(own_units * kWarps);
    constexpr int kFetches = kUnaligned<C> ? 32 + 1 : 1;  // each lane's copies arrive, and then the warp
    for (OfUnit& unit : units) {
      unit.v_fetched.init(kFetches), unit.v_read.init(Outputs ? 1 : kWarps);
      unit.z_fetched.init(C::kMamba2 ? 1 : kFetches), unit.y_staged.init(kWarps), unit.v_landed.init(1);
    }
  }
};

// What every warp of a block knows.
template <class C, bool Outputs>
struct ForwardBlock {
  using Shared = ForwardShared<C, Outputs>;

  const Problem& p;
  const ForwardSweep& sweep;
  Shared& shared;
  const int segment;                  // a carry's blocks take parts of segments, and this counts those
  const int first_unit, second_unit;  // the same if there is only one
  const Span span;

  MAMBA3_DEVICE int steps() const { return span.end - span.begin; }
  MAMBA3_DEVICE int units() const { return second_unit - first_unit + 1; }
  MAMBA3_DEVICE Unit unit(int nth) const { return unit_in_order(p, nth ? second_unit : first_unit); }
  MAMBA3_DEVICE int64_t slot(int part, const Unit& unit) const { return int64_t{part} * p.units + unit.index; }
};

}  // namespace mamba3::sm90
