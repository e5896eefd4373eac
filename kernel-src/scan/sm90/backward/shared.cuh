// What the warps of the fused gradient sweep hand to each other. A thread block takes one unit, and goes backwards
// through its segment by subintervals: the chunks that one sequence has in one interval. For each it first replays the
// state forwards, a step for each chunk but the last, and then takes a step in reverse for each chunk.
//
//   key warpgroups (2)   Q and dQ, or K and dK; one panel of S and of dS; half of A and of dA
//   value warpgroup      X and dY; Y and dX, and from them dz and dv
//   single warps (4)     three fetch, and write dv and dz; the fourth takes the turns at dq and dk
//
// Warps that mirror each other run the same instructions, because all loops together must fit the instruction cache.
#pragma once

#include "device/sm90/warpgroups.cuh"
#include "scan/sm90/backward/token_sums.cuh"
#include "scan/sm90/sweeps.h"
#include "scan/sm90/values.cuh"

namespace mamba3::sm90 {

// The three warps that fetch are named after their values. The first also fetches k and writes dv. The second also
// fetches the tables and writes the tokens' sums. The third also fetches q and writes dz.
enum Supply : int { kV, kDy, kZ, kSupplies };

struct BackwardSweep : FusedSweep {
  TensorMap value_maps[kSupplies], gradient_maps[2];  // the second are dv's and dz's
};

struct alignas(16) Subinterval {
  Chunk first;
  int chunks, replays;  // a final state that has a gradient takes one more replay
};

template <class C>
struct BackwardStep {
  Weights<C> weights;
  alignas(16) uint16_t phases[C::kMamba2 ? 1 : C::T][kPanelPairs];
  uint32_t bases[kPanelPairs];
  Chunk chunk;
  Subinterval subinterval;  // at its first step
  FusedShares<C> shares;
};

// A thread's pair's phases in one step.
template <class C>
class StepPhases {
 public:
  PairPhases<C> own;

  MAMBA3_DEVICE explicit StepPhases(const BackwardStep<C>& step) {
    if constexpr (!C::kMamba2) {
      const int row = lane() < C::T ? lane() : 0;
#pragma unroll
      for (int k = 0; k < C::kTokenGroups; k += 4)
        load_matrices<true>(since_start_ + k, shared_address(&step.phases[8 * k + row][8 * warp()]));
      own = from_base(step);
    }
  }

  // With fewer ranks there are more rotations than registers to keep them in. A second load has them found again.
  MAMBA3_DEVICE PairPhases<C> again(const BackwardStep<C>& step) const { return C::R == 4 ? own : from_base(step); }

 private:
  MAMBA3_DEVICE PairPhases<C> from_base(const BackwardStep<C>& step) const {
    const uint32_t start = __byte_perm(step.bases[threadIdx.x / 4], 0, 0x3232);
    PairPhases<C> phases;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k)
      phases.two[k] = since_start_[k] + start;  // a carry between the halves is 2^-16 turns
    return phases;
  }

  uint32_t since_start_[C::kTokenGroups < 4 ? 4 : C::kTokenGroups];
};

// Mamba-2's products read the last two where `v` and `dy` were fetched.
enum Staged : int { kXOut, kDYIn, kX, kDY };

// Every tile has a row for each (rank, token), or for the state each column of the values.
template <class C>
struct BackwardShared {
  // As many as fit. A replay's steps are shorter than a trip to memory.
  static constexpr int kStages = C::R == 4 ? 4 : C::kPanels == 1 || C::kMamba2 ? 3 : 2;
  static_assert(kStages <= SweepProgress::kLag, "a stage's sums are written just before it is filled again");
  static constexpr int kKeySlots = C::kMamba2 || C::kPanels == 1 ? 4 : C::R == 1 ? 2 : 3;

  Keys<C> fetched[kKeySlots];            // k, and in reverse then q
  Keys<C> prepared[C::kMamba2 ? 1 : 2];  // Q and K. Mamba-2 has what rounding drops of dS
  Keys<C> states[2];                     // S and dS, which Q and K read
  Tile staged[C::kMamba2 ? 2 : 4];       // see Staged
  Tile A, dA[2];                         // transposed, but for K's dA. A replay has X out in each dA by turns
  ValueTile<C> values[kStages][kSupplies - C::kMamba2];  // dv and dz take the place of v and z
  BackwardStep<C> steps[kStages];
  Chunk unwritten[kSupplies][kStages];  // whose results a stage will hold; without tokens if none
  Chunk first_chunks[2][kWarps];        // of the subinterval, which the key warpgroups have no registers for
  Bias<C> bias[2];
  Factors<C> factors;
  Signal<kStages> step_fetched, step_done;
  Signal<kKeySlots> keys_read;  // Mamba-2 reads them until the step is done
  Signal<1> landed[kSupplies];
  Signal<1> state_fetched, scored;  // S; and A and dA
  Signal<1> multiplied;             // the products of a step in reverse are complete
  Signal<1> turn, added;            // to the slice's sums
  Signal<1> finished;               // all sums have been written
  int ticket, slot;

  MAMBA3_DEVICE void init() {
    step_fetched.init(kSupplies + 32), step_done.init(3 * kWarps);  // each lane of one warp copies weights
    keys_read.init(1), multiplied.init(3 * kWarps), turn.init(1), added.init(2 * kWarps);
    state_fetched.init(1), scored.init(2 * kWarps), finished.init(2 * kWarps + 1);
    for (Signal<1>& signal : landed) signal.init(1);
  }
};

// How far a warp has come.
struct Progress {
  int step = 0;
  int chunks = 0;  // the steps in reverse

  MAMBA3_DEVICE int keys() const { return step + chunks; }  // the fetched tensors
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
  const int own_warp, slot;  // known to the compiler to be the same in all lanes

  // Only work that is seldom done needs it.
  MAMBA3_DEVICE Unit unit() const { return unit_in_order(p, opaque(unit_index)); }
  // A warp without pairs leaves its rows of Q and K at zero, and has no share of dq or dk.
  MAMBA3_DEVICE bool has_pairs() const { return C::kPanels > 1 || 8 * own_warp < p.pairs; }

  static MAMBA3_DEVICE int stage(int step) { return step % unsigned{Shared::kStages}; }

  MAMBA3_DEVICE Keys<C>& fetched(int key, const Progress& at) const {
    return shared.fetched[(at.keys() + kK - key) % unsigned{Shared::kKeySlots}];
  }

  // Q or K, in a step in reverse.
  MAMBA3_DEVICE Keys<C>& keys(int key, const Progress& at) const {
    return C::kMamba2 ? fetched(key, at) : shared.prepared[C::kMamba2 ? 0 : key];
  }

  template <Staged Name>
  MAMBA3_DEVICE Tile& staged(const Progress& at) const {
    if constexpr (C::kMamba2 && Name >= kX) {
      return reinterpret_cast<Tile&>(shared.values[stage(at.step)][Name == kX ? kV : kDy]);
    } else {
      return shared.staged[Name];
    }
  }

  // The replay takes the tiles of S and of dS by turns, so that the last chunk's state ends where it is needed.
  MAMBA3_DEVICE Keys<C>& entering_state(int chunks_behind) const { return shared.states[chunks_behind & 1]; }

  MAMBA3_DEVICE BackwardStep<C>& await_step(int step) const {
    shared.step_fetched.await(step);
    return shared.steps[stage(step)];
  }

  // Through shuffles, so that the compiler knows that the loops around products do not diverge.
  MAMBA3_DEVICE Subinterval await_subinterval(int step) const {
    const Subinterval subinterval = await_step(step).subinterval;
    return {subinterval.first, __shfl_sync(kAllLanes, subinterval.chunks, 0),
            __shfl_sync(kAllLanes, subinterval.replays, 0)};
  }

  // The barrier of the three warpgroups in each step.
  static MAMBA3_DEVICE void publish_operands() { fence_tiles(), warpgroups::sync(1, 3); }

  // After a replay. The value warpgroup frees the tiles that its copies have read, and the other two wait for that.
  static MAMBA3_DEVICE void free_replay() { warpgroups::arrive(2, 3); }
  static MAMBA3_DEVICE void await_replay() { warpgroups::sync(2, 3); }
};

}  // namespace mamba3::sm90
