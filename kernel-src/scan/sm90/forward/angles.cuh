// How the forward sweep adds up the angles. A key warp has time for 16 a lane. If a chunk has more, the producer's
// threads take them, each its own pair at its own tokens.
#pragma once

#include "scan/sm90/forward/runs.cuh"
#include "scan/tables.cuh"

namespace mamba3::sm90 {

// The phases at a producer thread's tokens of one chunk, in 2^-32 turns.
template <class C>
struct ChunkPhases {
  uint32_t at[C::kTokenGroups][2];
  float poison;

  MAMBA3_DEVICE BlockRotations of(int block) const { return {at[2 * block], at[2 * block + 1], poison}; }
};

// The angle of one pair of one unit since its sequence's start.
class RunningAngle {
 public:
  // At the first chunk of a run. A carry counts a sequence that it continues from zero.
  template <class C, bool Outputs>
  MAMBA3_DEVICE RunningAngle(const ForwardBlock<C, Outputs>& block, const Unit& unit, const Chunk& chunk, int pair) {
    const Problem& p = block.p;
    if (enters_sequence<false>(chunk)) {
      const int row = entering_row<false>(p, chunk);
      phase_ = initial_phase(p, row, unit.head, pair);
      if (pair < p.Na && row != kNoRow) poison_ = 0 * read_or(0, p.in.initial.angle, row, unit.head, pair);
    } else if (Outputs) {
      const Carry& carry = block.sweep.carry;
      phase_ = carry.phases[block.slot(entering_part<false>(carry, block.segment), unit) * kPanelPairs + pair];
    }
  }

  // At its last chunk, by one thread for each of a panel's pairs.
  template <class C, bool Outputs>
  MAMBA3_DEVICE void close(const ForwardBlock<C, Outputs>& block, const Unit& unit, const Chunk& chunk,
                           int pair) const {
    const ForwardSweep& sweep = block.sweep;
    const bool exists = pair < block.p.Na;
    if constexpr (Outputs) {
      const int row = leaves_sequence<false>(chunk) ? leaving_row<false>(block.p, chunk) : kNoRow;
      if (sweep.angle.data && row != kNoRow && exists) write(to_radians(phase_), sweep.angle, row, unit.head, pair);
    } else {
      sweep.carry.phases[block.slot(block.segment, unit) * kPanelPairs + pair] = exists ? phase_ : 0;
    }
  }

  // Replaces a lane's angles, as float32, by their phases. The lanes that share a pair lie `Apart` lanes apart, and
  // have `Count` consecutive tokens each. `live` is 1 for a pair that has angles, and else 0.
  template <int Lanes, int Apart, int Count>
  MAMBA3_DEVICE void advance(uint32_t (&bits)[Count], const float* turns, float live) {
    uint32_t total = Lanes > 1 ? 0 : phase_;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float step = precise_tanh(__uint_as_float(bits[i]), live) * turns[i];  // the same bits as in TableWriter
      poison_ = fmaf(0, step, poison_);
      bits[i] = total += wrap_phase(step);
    }
    if constexpr (Lanes > 1) {
      uint32_t before = phase_;
#pragma unroll
      for (int apart = Apart; apart < Lanes * Apart; apart *= 2) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, total, apart);
        before += (lane() / apart & 1) * other, total += other;
      }
#pragma unroll
      for (uint32_t& sum : bits) sum += before;
      total += phase_;
    }
    phase_ = total;
  }

  // NaN once one of those lanes has met an angle that is not finite, which a phase cannot express; else 0.
  template <int Lanes, int Apart>
  MAMBA3_DEVICE float poison() {
#pragma unroll
    for (int apart = Apart; apart < Lanes * Apart; apart *= 2) poison_ += __shfl_xor_sync(kAllLanes, poison_, apart);
    return poison_;
  }

 private:
  uint32_t phase_ = 0;
  float poison_ = 0;
};

// One unit's angles of one chunk, as a producer thread loads them. They are float32 if `Wide`, and else bfloat16.
template <class C, bool Wide>
class ChunkAngles {
 public:
  // Past the sequence's end the last angle repeats.
  MAMBA3_DEVICE ChunkAngles(const TrackRow& row, int start, int end) {
    const int own = start + 2 * lane_column();
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i)
      bits_[i / 2][i % 2] = warpgroups::load_bits(row.address(min(own + i / 2 * 8 + i % 2, end - 1)), Wide);
  }

  MAMBA3_DEVICE ChunkPhases<C> add_to(RunningAngle& angle, const PerToken<C>& turns, float live) const {
    ChunkPhases<C> phases;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) {
#pragma unroll
      for (int e = 0; e < 2; ++e) phases.at[k][e] = bits_[k][e] << (Wide ? 0 : 16);
      angle.advance<4, 1>(phases.at[k], turns.x[k], live);
    }
    phases.poison = angle.poison<4, 1>();
    return phases;
  }

 private:
  uint32_t bits_[C::kTokenGroups][2];
};

}  // namespace mamba3::sm90
