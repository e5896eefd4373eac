// The warp that serves one consumer: it finds each chunk's weights, fetches v and z, and writes y.
#pragma once

#include "scan/sm90/forward/shared.cuh"
#include "scan/tables.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct ValueWarp : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared;

  // The registers may hold this many times the state. It comes out of float32's range.
  static constexpr float kMostGain = 0x1p24f;

  const int nth;
  const Unit unit = Block::unit(nth);
  float scale = 1, span_decay = 1;

  MAMBA3_DEVICE void run() {
    auto& own = shared.units[nth];
    Chunk chunk = chunk_at(p, this->span.begin);
    const bool fresh = enters_sequence<false>(chunk);
    for (int step = 0; step < this->steps(); chunk = this->following(chunk, step++)) {
      weigh(chunk, own.steps[step % unsigned{Block::Shared::kSteps}]);
      own.v_read.await_earlier(step);
      __syncwarp();  // the elected lane hands over what all lanes wrote
      if (bulk::elect()) {
        ValueTile<C>& v = shared.v[nth][step % unsigned{Block::Shared::kValueStages}];
        bulk::expect(own.v_fetched.at(step), sizeof v);
        v.fetch(sweep.v_map, chunk, unit, own.v_fetched.at(step));
        if constexpr (Outputs) {
          bulk::prefetch_box(sweep.v_map, unit.first_column, chunk.start + C::T, unit.head, chunk.batch);
          if (p.in.z.data) bulk::prefetch_box(sweep.z_map, unit.first_column, chunk.start + C::T, unit.head, chunk.batch);
        }
      }
      if constexpr (Outputs) {
        if (step > 0) write_y(step - 1);
        if (bulk::elect()) {
          bulk::expect(own.z_fetched.at(step), p.in.z.data ? sizeof(ValueTile<C>) : 0);
          if (p.in.z.data) shared.z[nth].fetch(sweep.z_map, chunk, unit, own.z_fetched.at(step));
        }
      }
    }
    if constexpr (Outputs) {
      write_y(this->steps() - 1);
    } else if (lane() == 0) {
      sweep.carry.links[this->slot(unit)] = {fresh ? Link::kFresh : Link::kContinued, span_decay};
    }
  }

 private:
  MAMBA3_DEVICE void write_y(int step) const {
    auto& own = shared.units[nth];
    own.y_staged.await(step);
    shared.z[nth].write(p, sweep.y_map, sweep.y, Chunk{own.steps[step % 2u].chunk}, unit);
    ValueTile<C>::await_writes();
  }

  // Past the chunk's end a token has no weight and does not decay.
  MAMBA3_DEVICE void weigh(Chunk chunk, ForwardStep<C>& step) {
    constexpr int kPasses = (C::T + 31) / 32;
    const int last = count(chunk) - 1;
    float level[kPasses], self[kPasses], later[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int t = lane() + 32 * i;
      const TokenWeights token(p, C::kMamba2, chunk, unit.head, min(t, last));
      level[i] = t > last ? 0 : token.step, self[i] = t > last ? 0 : token.self, later[i] = t > last ? 0 : token.later;
    }
    prefetch_scalars(chunk);
    float total = 0;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      level[i] = scan_lanes(level[i], Plus{}) + total;
      total = __shfl_sync(kAllLanes, level[i], max(min(last - 32 * i, 31), 0));
    }

    const float decay = fast_exp2(total), entering = enters_sequence<false>(chunk) ? 1 : scale;
    const float decayed = entering * decay;
    const bool rescales = !(decayed >= 1 / kMostGain && decayed <= kMostGain);
    scale = rescales ? 1 : decayed, span_decay *= decay;
    const float gain = fast_reciprocal(scale);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int t = lane() + 32 * i;
      if (t >= C::T) continue;
      Weights<C>& weights = step.weights;
      weights.out[t] = later[i] * fast_exp2(total - level[i]) * gain;
      if constexpr (Outputs) {
        weights.level[t] = level[i], weights.later[t] = later[i], weights.self[t] = self[i];
        weights.in[t] = fast_exp2(level[i]) * entering;
      }
    }
    if (rescales) chunk.bits |= ForwardStep<C>::kRescales;
    if (lane() == 0) step.chunk = chunk, step.entering = entering, step.leaving = scale, step.rescale = decayed;
  }

  // Those of a later chunk of the row, on the guess that its tokens lie side by side.
  MAMBA3_DEVICE void prefetch_scalars(const Chunk& chunk) const {
    const Values& t = lane() % 4 == 0 ? p.in.adt : lane() % 4 == 1 || C::kMamba2 ? p.in.dt : p.in.trap;
    const int position = chunk.start + 2 * C::T + lane() / 4 * 8;
    prefetch_to_l2_if(position < p.S, static_cast<const char*>(t.data) + offset(t, chunk.batch, unit.head, position) *
                                                                             (t.dtype == Dtype::Float32 ? 4 : 2));
  }
};

}  // namespace mamba3::sm90
