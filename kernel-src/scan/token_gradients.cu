// The gradients of angles, adt, dt and trap. Those of a step of the angle and of the level are sums over all later
// tokens; one warp takes them backwards through one stretch of one head, starting from the products at its end.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/rotary.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kTokenWarps = 4;
constexpr int kBatch = 16;  // tokens at a time; lanes 2i and 2i + 1 take token i's numbers

template <Dtype D>
struct StretchWalker {
  const Problem& p;
  const TokenGradients& g;
  const int head;
  float turn[2] = {}, level = 0;  // the sums over the tokens behind; turn for pairs lane and 32 + lane

  MAMBA3_DEVICE void run(int stretch) {
    const int begin = p.stretch_chunk[stretch], last = p.stretch_chunk[stretch + 1] - 1;
    for (int index = last; index >= begin; --index) {
      const Chunk chunk = p.chunks[index];
      const Ends* ends = g.ends ? g.ends + int64_t{chunk.sequence} * p.H + head : nullptr;
      if (enters_sequence<true>(chunk)) {
        level = ends ? ends->level : 0;
        each_block([&](int m, int pair) { turn[m] = ends ? ends->turn_at_end[pair] : 0; });
      } else if (index == last) {
        start_from_crossing(stretch + 1, ends);
      }
      for (int base = (count(chunk) - 1) / kBatch * kBatch; base >= 0; base -= kBatch) step(chunk, base, ends);
      if (leaves_sequence<true>(chunk) && g.initial_angle.data) {
        each_block([&](int m, int pair) { write(turn[m], g.initial_angle, chunk.sequence, head, pair); });
      }
    }
  }

 private:
  template <class Body>
  MAMBA3_DEVICE void each_block(Body body) const {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (kBlockPairs * m + lane() < p.Na) body(m, kBlockPairs * m + lane());
    }
  }

  MAMBA3_DEVICE void start_from_crossing(int stretch, const Ends* ends) {
    const Crossing* shares = g.sums.crossings + (int64_t{stretch} * p.units + head * p.head_units) * kSweepWarps;
    each_block([&](int m, int pair) { turn[m] = ends ? ends->turn_inside[pair] : 0; });
#pragma unroll kSweepWarps
    for (int i = 0; i < kSweepWarps * p.head_units; ++i) {
      level += shares[i].level;
      each_block([&](int m, int pair) { turn[m] -= shares[i].turn[pair]; });
    }
  }

  // A sum of the sweeps', over the head's one or two units.
  MAMBA3_DEVICE float of_head(const float* sums, int token) const {
    const float* first = sums + int64_t{head} * p.head_units * p.tokens + token;
    return p.head_units == 1 ? first[0] : first[0] + first[p.tokens];
  }

  MAMBA3_DEVICE void step(const Chunk& chunk, int base, const Ends* ends) {
    const int own = lane() / 2, tokens = min(kBatch, count(chunk) - base);
    const int position = chunk.start + base + own, token = first_token(p, chunk) + base + own;
    float dt = 0, trap = 0, dlater = 0, dself = 0, dbefore = 0, dlevel = 0;
    if (own < tokens) {
      dt = read(p.in.dt, chunk.batch, head, position), trap = read(p.in.trap, chunk.batch, head, position);
      dlater = of_head(g.sums.later, token), dself = of_head(g.sums.self, token);
      const bool first = base + own == 0 && leaves_sequence<true>(chunk);
      dbefore = !first ? of_head(g.sums.later, token - 1) : ends ? ends->later : 0;
      dlevel = of_head(g.sums.level, token) - p.weights[int64_t{head} * p.tokens + token].later * dlater;
    }

    float through_angles[kBatch] = {};
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m < p.turned_blocks) step_angles(chunk, base, tokens, kBlockPairs * m + lane(), dt, turn[m], through_angles);
    }
    sum_and_deal<kBatch, 1>(through_angles);

#pragma unroll
    for (int apart = 2; apart < 32; apart *= 2) {
      const float behind = __shfl_down_sync(kAllLanes, dlevel, apart);
      if (lane() + apart < 32) dlevel += behind;
    }
    dlevel += level;
    level = __shfl_sync(kAllLanes, dlevel, 0);
    if (own >= tokens || lane() % 2) return;
    const float now = sigmoid(trap), before = sigmoid(-trap), dnow = dlater + dself;
    write(dlevel, g.adt, chunk.batch, head, position);
    write(now * dnow + before * dbefore + through_angles[0], g.dt, chunk.batch, head, position);
    write(dt * now * before * (dnow - dbefore), g.trap, chunk.batch, head, position);
  }

  MAMBA3_DEVICE void step_angles(const Chunk& chunk, int base, int tokens, int pair, float dt, float& sum,
                                 float (&ddt)[kBatch]) const {
    const int live = pair < p.Na ? tokens : 0, width = turned_pairs(p);
    const int64_t source = offset(p.in.angles, chunk.batch, chunk.start + base, head, pair);
    const int64_t target = offset(g.angles, chunk.batch, chunk.start + base, head, pair);
    const float* dturn = g.sums.turn + (int64_t{head} * p.head_units * p.tokens + first_token(p, chunk) + base) * width + pair;
    float raw[kBatch], own[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      raw[i] = i < live ? read_as<D>(p.in.angles.data, source + i * p.in.angles.stride[1]) : 0;
      own[i] = i < live ? dturn[i * width] : 0;
    }
    if (p.head_units > 1) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) own[i] += i < live ? dturn[(int64_t{p.tokens} + i) * width] : 0;
    }
#pragma unroll
    for (int i = kBatch - 1; i >= 0; --i) {
      // tanh = above - below and 1 - tanh^2 = 4 above below, which keeps its accuracy where tanh saturates.
      const float small = fast_exp2(-2 * kLog2e * fabsf(raw[i]));
      const float above = fast_reciprocal(1 + small), below = small * above;
      const float step = __shfl_sync(kAllLanes, dt, 2 * i);
      if (i >= live) continue;
      sum += own[i];
      ddt[i] += kPi * sum * copysignf(above - below, raw[i]);
      write_as<D>(g.angles.data, target + i * g.angles.stride[1], 4 * kPi * sum * step * above * below);
    }
  }
};

template <Dtype D>
__global__ void __launch_bounds__(32 * kTokenWarps)
    token_gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ TokenGradients g) {
  const int64_t task = int64_t{blockIdx.x} * kTokenWarps + warp();
  if (task < int64_t{p.stretches} * p.H) StretchWalker<D>{p, g, static_cast<int>(task % p.H)}.run(task / p.H);
}

}  // namespace

cudaError_t token_gradients(const Problem& p, const TokenGradients& g, cudaStream_t stream) {
  const Dtype dtype = p.in.angles.dtype;
  const auto kernel = dtype == Dtype::Float32    ? token_gradients_kernel<Dtype::Float32>
                      : dtype == Dtype::Bfloat16 ? token_gradients_kernel<Dtype::Bfloat16>
                      : dtype == Dtype::Float16  ? token_gradients_kernel<Dtype::Float16>
                                                 : token_gradients_kernel<Dtype::Float64>;
  return launch(kernel, (int64_t{p.stretches} * p.H + kTokenWarps - 1) / kTokenWarps, 32 * kTokenWarps, 0, stream, p, g);
}

}  // namespace mamba3
