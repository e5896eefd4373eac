// What the warps of the fused gradient sweep hand to each other. A thread block takes one unit, and goes backwards
// through its segment by stretches: the chunks that one sequence has in one interval. For each it first replays the
// state forwards, a step for each chunk but the last, and then takes a step in reverse for each chunk.
//
//   first keys    the first panel of Q, K, S and dS, transposed; their gradients, and the angles'
//   second keys   the same for the second panel; X; A and dA
//   values        dY; Y and dX, and from them dz and dv
//   single warps  three fetch, and one of those also writes dv and dz; the fourth takes the turns at dq and dk
#pragma once

#include "device/sm90/warpgroups.cuh"
#include "scan/sm90/backward/token_sums.cuh"
#include "scan/sm90/sweeps.h"
#include "scan/sm90/values.cuh"

namespace mamba3::sm90 {

struct BackwardSweep : FusedSweep {
  TensorMap v_map, z_map, dy_map, dv_map, dz_map;
};

struct alignas(16) Stretch {
  Chunk first;
  int chunks, replays;  // a final state that has a gradient takes one more replay
};

template <class C>
struct alignas(16) BackwardStep {
  Weights<C> weights;
  uint16_t phases[C::T][kPanelPairs];
  uint32_t bases[kPanelPairs];
  Chunk chunk;
  Stretch stretch;         // at its first step
  int64_t token;           // in the token sums
  int64_t planes[kWarps];  // in the slices' sums
};

template <class C>
struct BackwardShared {
  // As many as fit. A replay's steps are shorter than a trip to memory.
  static constexpr int kStages = C::R == 4 ? 4 : 2, kKeySlots = C::R == 1 && !C::kMamba2 ? 2 : 4;

  Keys<C> fetched[kKeySlots];                // k, and in reverse then q
  Keys<C> prepared[C::kMamba2 ? 1 : 2];      // Mamba-2 has here what rounding drops of dS
  Tile S[C::kPanels], dS[C::kPanels];        // (pair, side) x column
  Tile X, dY, X_out, dY_in;                  // column x (rank, token)
  Tile scores[2];                            // A and dA. A replay has X out in each by turns
  ValueTile<C> v[kStages], z[kStages], dy[kStages];  // dv and dz take the place of v and z
  BackwardStep<C> steps[kStages];
  Chunk unwritten[kStages];  // whose dv and dz a stage will hold; without tokens in a replay
  Bias<C> bias[2];
  Mimo<C> mimo;
  FusedShares<C> shares;
  Signal<kStages> step_fetched, step_done;
  Signal<kKeySlots> keys_read;
  Signal<1> multiplied;   // the products of a step in reverse are complete
  Signal<1> turn, added;  // to the slice's sums
  int ticket, slot;

  MAMBA3_DEVICE Tile& A() { return scores[0]; }
  MAMBA3_DEVICE Tile& dA() { return scores[1]; }

  MAMBA3_DEVICE void init() {
    constexpr int kFetchers = 3, kKeyWarps = C::kPanels * kWarps;
    step_fetched.init(kFetchers + 32), step_done.init(3 * kWarps);  // each lane copies weights
    keys_read.init(1), multiplied.init(3 * kWarps), turn.init(1), added.init(kKeyWarps);
  }
};

// How far a warp has come.
struct Progress {
  int step = 0;
  int keys = 0;    // fetched tensors
  int chunks = 0;  // steps in reverse
};

// What every warp of a block knows.
template <class C>
struct BackwardBlock {
  using Shared = BackwardShared<C>;

  const Problem& p;
  const BackwardSweep& sweep;
  Shared& shared;
  const int segment, unit_index, slice, turn;
  const Span span;

  MAMBA3_DEVICE Unit unit() const { return unit_in_order(p, unit_index); }
  static MAMBA3_DEVICE int stage(int step) { return step % unsigned{Shared::kStages}; }
  MAMBA3_DEVICE Keys<C>& fetched(int nth) const { return shared.fetched[nth % unsigned{Shared::kKeySlots}]; }

  // Q or K, in a step in reverse.
  MAMBA3_DEVICE Keys<C>& keys(Key key, const Progress& at) const {
    return C::kMamba2 ? fetched(at.keys + (key == kQ)) : shared.prepared[key % (2 - C::kMamba2)];
  }

  MAMBA3_DEVICE BackwardStep<C>& await_step(int step) const {
    shared.step_fetched.await(step);
    return shared.steps[stage(step)];
  }

  // The two barriers of the three warpgroups. The first publishes the operands, the second A and dA.
  static MAMBA3_DEVICE void publish_operands() { fence_tiles(), warpgroups::sync(1, 3); }
  static MAMBA3_DEVICE void await_scores() { warpgroups::sync(2, 3); }
};

}  // namespace mamba3::sm90
