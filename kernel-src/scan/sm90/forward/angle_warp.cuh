// The warp that adds up one unit's angles, a pair to each lane. The first unit's also fetches q and k.
#pragma once

#include "scan/sm90/forward/shared.cuh"
#include "scan/tables.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct AngleWarp : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared;

  const int nth;
  const Unit unit = Block::unit(nth);
  uint32_t phase = kHalfStep;

  MAMBA3_DEVICE void run() {
    if constexpr (C::kMamba2) {
      if (nth == 0) fetch_only();
    } else if (p.in.angles.dtype == Dtype::Float32) {
      add_angles<Dtype::Float32>();
    } else if (p.in.angles.dtype == Dtype::Bfloat16) {
      add_angles<Dtype::Bfloat16>();
    } else {
      add_angles<Dtype::Float16>();
    }
  }

 private:
  MAMBA3_DEVICE void fetch_only() {
    Chunk chunk = chunk_at(p, this->span.begin);
    for (int step = 0; step < this->steps(); chunk = this->following(chunk, step++)) {
      shared.keys_used.await_earlier(step);
      fetch(chunk, step);
    }
  }

  template <Dtype D>
  MAMBA3_DEVICE void add_angles() {
    Chunk chunk = chunk_at(p, this->span.begin);
    if (Outputs && !enters_sequence<false>(chunk))
      phase += sweep.carry.phases[(this->slot(unit) - p.units) * kPanelPairs + lane()];
    auto& own = shared.units[nth];
    for (int step = 0; step < this->steps(); chunk = this->following(chunk, step++)) {
      float poison = 0;
      if (MAMBA3_SELDOM(enters_sequence<false>(chunk))) poison = open(chunk);
      AngleBatch<D> angles(p, chunk, unit.head, 0, 0);
      stage_dt(chunk, own.dt);
      prefetch<D>(chunk);

      shared.keys_read.await_earlier(step);
      if (nth == 0) fetch(chunk, step);
      ForwardPhases<C>& phases = own.phases[step % unsigned{Block::Shared::kFetchStages}];
#pragma unroll 1
      for (int base = 0; base < C::T; base += kTokenBatch) {
        const AngleBatch<D> batch = angles;
        // Past the chunk's end dt is zero, so any of its angles will do.
        if (base + kTokenBatch < C::T && base + kTokenBatch < count(chunk))
          angles = AngleBatch<D>(p, chunk, unit.head, 0, base + kTokenBatch);
#pragma unroll
        for (int i = 0; i < kTokenBatch; i += 8)
          phases.tokens[(base + i) / 8][lane()] = add_eight(batch.raw + i, own.dt + base + i, poison);
      }
      phases.poison[lane()] = poison;
      shared.keys_fetched.arrive(step);
      if (Outputs && MAMBA3_SELDOM(leaves_sequence<false>(chunk))) close(chunk);
    }
    if constexpr (!Outputs) sweep.carry.phases[this->slot(unit) * kPanelPairs + lane()] = phase - kHalfStep;
  }

  // The steps are to_phase's: a conversion to 64 bits drops whole turns from its lower half.
  template <Dtype D>
  MAMBA3_DEVICE uint4 add_eight(const Element<D>* angles, const float* steps, float& poison) {
    const float4 low = *reinterpret_cast<const float4*>(steps), high = *reinterpret_cast<const float4*>(steps + 4);
    const float dt[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, live = lane() < p.Na ? 1 : 0;
    uint32_t through[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float step = precise_tanh(angles[i].get(), live) * dt[i];
      poison = fmaf(0, step, poison);
      through[i] = phase += static_cast<uint32_t>(__float2ll_rn(step));
    }
    const auto two = [&](int i) { return __byte_perm(through[i], through[i + 1], 0x7632); };
    return {two(0), two(2), two(4), two(6)};
  }

  // Half of dt, in 2^-32 turns.
  MAMBA3_DEVICE void stage_dt(const Chunk& chunk, float* dt) const {
#pragma unroll
    for (int pass = 0; pass < C::T; pass += 32) {
      const int t = pass + lane() % C::T;
      const float own = read(p.in.dt, chunk.batch, unit.head, chunk.start + min(t, count(chunk) - 1));
      if (lane() < C::T) dt[t] = t < count(chunk) ? own * 0x1p31f : 0;
    }
    __syncwarp();
  }

  // The angles that follow the chunk in its row.
  template <Dtype D>
  MAMBA3_DEVICE void prefetch(const Chunk& chunk) const {
    const auto* angles = static_cast<const Element<D>*>(p.in.angles.data);
#pragma unroll
    for (int pass = 0; pass < C::T; pass += 32) {
      const int position = chunk.start + C::T + pass + lane();
      prefetch_to_l2_if(position < p.S && p.Na > 0, angles + offset(p.in.angles, chunk.batch, position, unit.head));
    }
  }

  // Returns the poison.
  MAMBA3_DEVICE float open(const Chunk& chunk) {
    const int row = entering_row<false>(p, chunk), head = opaque(unit.head), pair = opaque(lane());
    phase = kHalfStep + initial_phase(p, row, head, pair);
    return pair < p.Na && row != kNoRow ? 0 * read_or(0, p.in.initial.angle, row, head, pair) : 0;
  }

  MAMBA3_DEVICE void close(const Chunk& chunk) const {
    const int row = leaving_row<false>(p, chunk), pair = opaque(lane());
    if (sweep.angle.data && row != kNoRow && pair < p.Na)
      write(to_radians(phase - kHalfStep), sweep.angle, row, opaque(unit.head), pair);
  }

  MAMBA3_DEVICE void fetch(const Chunk& chunk, int step) const {
    if (!bulk::elect()) return;
    auto& raw = shared.raw(step);
    const uint32_t barrier = shared.keys_fetched.at(step);
    shared.tokens[step % unsigned{Block::Shared::kFetchStages}] = count(chunk);
    bulk::expect(barrier, sizeof raw);
    if constexpr (Outputs) fetch_keys(p, kQ, chunk, unit.group, raw[0], barrier);
    fetch_keys(p, kK, chunk, unit.group, raw[Outputs], barrier);
  }
};

}  // namespace mamba3::sm90
