// The gradients of angles, adt, dt and trap. Those of a step of the angle and of the level are sums over all later
// tokens; one warp takes them backwards through one interval of one head, starting from the products at its end.
//
// Where the heads share their angles, a block adds up its heads' gradients, and leaves that in place of its first
// head's dtheta. A second kernel adds up the blocks.
#include "device/launch.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/rotary.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kTokenWarps = 4;
constexpr int kTokenBlocksPerSm = 4;  // limited by registers
constexpr int kBatch = 16;            // tokens at a time; lanes 2i and 2i + 1 take token i's numbers

constexpr int head_groups(const Problem& p) { return (p.H + kTokenWarps - 1) / kTokenWarps; }

// Adds up one batch of one panel over the heads of a block. All of its warps must make the same calls.
class HeadSum {
 public:
  MAMBA3_DEVICE void put(int token, float x) { shares()[warp()][token][lane()] = x; }

  // Each warp writes a quarter of the tokens.
  MAMBA3_DEVICE void write(float* target, int tokens) {
    __syncthreads();  // publishes the shares, frees the other turn's, and follows every read of `target`
#pragma unroll
    for (int i = 0; i < kBatch / kTokenWarps; ++i) {
      const int token = kTokenWarps * i + warp();
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kTokenWarps; ++w) sum += shares()[w][token][lane()];
      if (token < tokens) target[kPanelPairs * token + lane()] = sum;
    }
    turn_ ^= 1;
  }

 private:
  using Shares = float[kTokenWarps][kBatch][kPanelPairs];

  MAMBA3_DEVICE Shares& shares() const {
    __shared__ Shares both[2];
    return both[turn_];
  }

  int turn_ = 0;
};

// The tokens that one sequence has in one interval, for one head. The `Usual` call has angles, up to two units a head,
// and no earlier key block, so that no branch lies between its loads.
template <Dtype D, bool SharedAngles, bool Usual>
struct Piece {
  const Problem& p;
  const TokenGradients& g;
  HeadSum& head_sum;
  const int head, interval;
  const bool present;  // false for a warp past the last head, which only keeps the barriers
  const Chunk first, last;
  const Ends* const start = ends_of(entering_row<false>(p, first));  // used only if the piece opens its sequence
  const Ends* const end =
      g.ends ? ends_of(leaving_row<false>(p, p.chunks[p.first_chunk[first.sequence + 1] - 1])) : nullptr;
  const int tokens = last.start + count(last) - first.start;
  const bool opens = enters_sequence<false>(first), closes = leaves_sequence<false>(last);

  // Sums over the tokens behind; dtheta for pairs lane and 32 + lane.
  float dtheta[2] = {}, level = 0;
  float correction = 0;  // of the level's sum, for each unit of a term's square

  MAMBA3_DEVICE void run() {
    each_panel([&](int m, int pair) {
      dtheta[m] = !end ? 0 : closes ? end->dtheta_at_end[pair] : end->dtheta_inside[pair];
      if (!closes)
        dtheta[m] -= boundary(interval + 1, [&](const BoundaryProducts& share) { return share.dtheta[pair]; });
    });
    start_level();
    for (int base = (tokens - 1) / kBatch * kBatch; base >= 0; base -= kBatch) step(base);
  }

 private:
  MAMBA3_DEVICE const Ends* ends_of(int row) const {
    return g.ends && row != kNoRow ? g.ends + int64_t{row} * p.H + head : nullptr;
  }

  template <class Body>
  MAMBA3_DEVICE void each_panel(Body body) const {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (kPanelPairs * m + lane() < p.Na) body(m, kPanelPairs * m + lane());
    }
  }

  template <class Field>
  MAMBA3_DEVICE float boundary(int at, Field field) const {
    const BoundaryProducts* shares = g.sums.boundaries + (int64_t{at} * p.units + head * p.head_units) * kSweepWarps;
    float sum = 0;
#pragma unroll kSweepWarps
    for (int i = 0; i < kSweepWarps * p.head_units; ++i) sum += field(shares[i]);
    return sum;
  }

  // A sum of the sweeps' for token t, over the head's units.
  MAMBA3_DEVICE float of_head(const float* sums, int t) const {
    const float* own = sums + int64_t{head} * p.head_units * p.tokens + first_token(p, first) + t;
    const float second = p.head_units > 1 ? own[p.tokens] : 0;
    float sum = own[0] + second;
    for (int unit = 2; !Usual && unit < p.head_units; ++unit) sum += own[int64_t{unit} * p.tokens];
    return sum;
  }

  // The gradient of a token's level, and the size of the two terms whose difference it is.
  struct LevelTerm {
    float value, square;
  };

  MAMBA3_DEVICE LevelTerm level_term(int t) const {
    const float weight = p.weights[int64_t{head} * p.tokens + first_token(p, first) + t].later;
    const float as_query = of_head(g.sums.level, t), as_key = weight * of_head(g.sums.later, t);
    return {as_query - as_key, as_query * as_query + as_key * as_key};
  }

  // The level's sum is known at both ends of the piece. What the terms between miss of that difference is their
  // rounding, which is given back to each in proportion to its square.
  MAMBA3_DEVICE void start_level() {
    const auto of_level = [](const BoundaryProducts& share) { return share.level[0] + share.level[1]; };
    const float at_start = !opens ? boundary(interval, of_level) : start ? start->level_at_start : 0;
    level = !closes ? boundary(interval + 1, of_level) : end ? end->level_at_end : 0;
    float sum = 0, squares = 0;
#pragma unroll 4
    for (int t = lane(); t < tokens; t += 32) {
      const LevelTerm term = level_term(t);
      sum += term.value, squares += term.square;
    }
    correction = (at_start - level - sum_lanes(sum)) / sum_lanes(squares);
    if (!(fabsf(correction) < INFINITY)) correction = 0;
  }

  // One batch of one panel of angles, and the gradients of the tokens' own rotations.
  struct Angles {
    Element<D> raw[kBatch] = {};
    float dtheta[kBatch];
  };

  MAMBA3_DEVICE Angles load_angles(int base, int panel) const {
    const Values& angles = p.in.angles;
    const int pair = min(kPanelPairs * panel + lane(), p.Na - 1);
    const auto dtheta = [&](int unit) {
      return g.sums.dtheta + pairs_offset(p, head * p.head_units + unit, panel, first_token(p, first) + base) + lane();
    };
    Angles batch{};
    if (!Usual && p.Na == 0) return batch;
    load_tokens(
        batch.raw,
        static_cast<const Element<D>*>(angles.data) + offset(angles, first.batch, first.start + base, head, pair),
        angles.stride[1], tokens - base);
    load_tokens(batch.dtheta, dtheta(0), kPanelPairs, tokens - base);
#pragma unroll 1
    for (int unit = 1; unit < p.head_units && (!Usual || unit < 2); ++unit) {
      float more[kBatch];
      load_tokens(more, dtheta(unit), kPanelPairs, tokens - base);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch.dtheta[i] += more[i];
    }
    return batch;
  }

  // One line a lane, of the first panel.
  MAMBA3_DEVICE void prefetch_angles(int base) const {
    const Values& angles = p.in.angles;
    const int t = base + lane() % kBatch;
    const void* raw = static_cast<const Element<D>*>(angles.data) + offset(angles, first.batch, first.start + t, head);
    const void* dtheta = g.sums.dtheta + pairs_offset(p, head * p.head_units, 0, first_token(p, first) + t);
    prefetch_to_l2_if(p.Na > 0, lane() < kBatch ? raw : dtheta);
  }

  MAMBA3_DEVICE void step(int base) {
    const Angles angles = load_angles(base, 0);
    if (base > 0) prefetch_angles(base - kBatch);
    const bool live = base + lane() / 2 < tokens;
    const int t = min(base + lane() / 2, tokens - 1), position = first.start + t;
    const bool preceded = t > 0 || !opens;
    const float dt = read(p.in.dt, first.batch, head, position), trap = read(p.in.trap, first.batch, head, position);
    const float dnow = of_head(g.sums.later, t) + of_head(g.sums.self, t);
    float dbefore = of_head(g.sums.later, t - preceded);
    const LevelTerm term = level_term(t);
    if (!preceded) dbefore = start ? start->later : 0;

    float through_angles = Usual || p.Na > 0 ? step_angles(angles, base, 0, dt, dtheta[0]) : 0;
    if (p.rotated_panels > 1) through_angles += step_angles(load_angles(base, 1), base, 1, dt, dtheta[1]);

    float dlevel = !live ? 0 : correction == 0 ? term.value : fmaf(correction, term.square, term.value);
#pragma unroll
    for (int apart = 2; apart < 32; apart *= 2) {
      const float behind = __shfl_down_sync(kAllLanes, dlevel, apart);
      if (lane() + apart < 32) dlevel += behind;
    }
    dlevel += level;
    level = __shfl_sync(kAllLanes, dlevel, 0);
    if (!present || !live || lane() % 2) return;
    const bool adds = !Usual && continues(p);
    const float now = sigmoid(trap), before = sigmoid(-trap);
    put(adds, preceded || (p.in.initial.ssm && start) ? dlevel : 0, g.adt, first.batch, head, position);
    put(adds, now * dnow + before * dbefore + through_angles, g.dt, first.batch, head, position);
    put(adds, dt * now * before * (dnow - dbefore), g.trap, first.batch, head, position);
  }

  // Writes the gradients of the angles, and returns what they add to that of this lane's dt.
  MAMBA3_DEVICE float step_angles(const Angles& angles, int base, int panel, float dt, float& sum) const {
    const int pair = kPanelPairs * panel + lane(), live = pair < p.Na ? tokens - base : 0;
    auto* target = static_cast<Element<D>*>(g.angles.data) +
                   offset(g.angles, first.batch, first.start + base + kBatch, head, pair);
    float ddt[kBatch];
#pragma unroll
    for (int i = kBatch - 1; i >= 0; --i) {
      // |tanh| = above - below and 1 - tanh^2 = 4 above below, which keeps its accuracy where tanh saturates.
      const float raw = angles.raw[i].get(), small = fast_exp2(-2 * kLog2e * fabsf(raw));
      const float above = fast_reciprocal(1 + small), below = small * above;
      if (i < live) sum += angles.dtheta[i];
      ddt[i] = sum * copysignf(above - below, raw);
      const float gradient = sum * __shfl_sync(kAllLanes, 4 * kPi * dt, 2 * i) * above * below;
      target -= g.angles.stride[1];
      if constexpr (SharedAngles) {
        head_sum.put(i, present && i < live ? gradient : 0);
      } else {
        if (i < live) target->set(gradient);
      }
    }
    if constexpr (SharedAngles) {
      const int first_unit = head / kTokenWarps * kTokenWarps * p.head_units;
      head_sum.write(g.sums.dtheta + pairs_offset(p, first_unit, panel, first_token(p, first) + base), tokens - base);
    }
    sum_and_deal<kBatch, 1>(ddt);
    return kPi * ddt[0];
  }
};

template <Dtype D, bool SharedAngles, bool Usual>
__global__ void __launch_bounds__(32 * kTokenWarps, kTokenBlocksPerSm)
    token_gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ TokenGradients g) {
  const int interval = blockIdx.x / head_groups(p), head = blockIdx.x % head_groups(p) * kTokenWarps + warp();
  const bool present = head < p.H;
  if (!SharedAngles && !present) return;
  HeadSum head_sum;
  const int end = p.interval_chunk[interval + 1];
  for (int index = p.interval_chunk[interval]; index < end;) {
    const Chunk first = p.chunks[index];
    index = min(end, p.first_chunk[first.sequence + 1]);
    Piece<D, SharedAngles, Usual>{p, g, head_sum, min(head, p.H - 1), interval, present, first, p.chunks[index - 1]}
        .run();
  }
}

// A warp takes one token. Those past the last offset of cu_seqlens have their zeros already.
__global__ void __launch_bounds__(32 * kTokenWarps)
    shared_angles_kernel(const __grid_constant__ Problem p, const __grid_constant__ TokenGradients g) {
  const int token = blockIdx.x * kTokenWarps + warp();
  if (token >= (p.cu_seqlens.data ? p.offsets[p.sequences] : p.tokens)) return;
  for (int panel = 0, pair = lane(); pair < p.Na; ++panel, pair += kPanelPairs) {
    float sum = 0;
#pragma unroll 8
    for (int head = 0; head < p.H; head += kTokenWarps) {
      sum += g.sums.dtheta[pairs_offset(p, head * p.head_units, panel, token) + lane()];
    }
    write(sum, g.angles, token / p.S, token % p.S, 0, pair);
  }
}

}  // namespace

cudaError_t token_gradients(const Problem& p, const TokenGradients& g, cudaStream_t stream) {
  const bool shared = p.H > 1 && p.Na > 0 && g.angles.stride[2] == 0;
  const auto kernel = pick_dtype(p.in.angles.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    if (p.Na > 0 && p.head_units <= 2 && !continues(p)) {
      return shared ? token_gradients_kernel<D, true, true> : token_gradients_kernel<D, false, true>;
    }
    return shared ? token_gradients_kernel<D, true, false> : token_gradients_kernel<D, false, false>;
  });
  const cudaError_t error = launch(kernel, int64_t{p.intervals} * head_groups(p), 32 * kTokenWarps, 0, stream, p, g);
  if (error != cudaSuccess || !shared) return error;
  return launch(shared_angles_kernel, (p.tokens + kTokenWarps - 1) / kTokenWarps, 32 * kTokenWarps, 0, stream, p, g);
}

}  // namespace mamba3
