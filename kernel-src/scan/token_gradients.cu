// The gradients of angles, adt, dt and trap. Those of a step of the angle and of the level are sums over all later
// tokens; one warp takes them backwards through one interval of one head, starting from the products at its end.
//
// Where the heads share their angles, a block adds up its heads' gradients, and leaves that in place of its first
// head's dtheta. A second kernel adds up the blocks.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/angle_quads.cuh"
#include "scan/checkpoints.h"
#include "scan/chunks.cuh"
#include "scan/follower.cuh"
#include "scan/rotary.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kTokenWarps = 4;
constexpr int kTokenBlocksPerSm = 4;  // limited by registers, on a card with enough shared memory
constexpr int kLongestPiece = (1 << interval_shift(1)) + kChunkRows;

constexpr int head_groups(const Problem& p) { return (p.H + kTokenWarps - 1) / kTokenWarps; }

// Adds up one batch over the heads of a block. All of its warps must make the same calls.
class HeadSum {
 public:
  static_assert(kLaneTokens == kTokenWarps);

  MAMBA3_DEVICE void put(int i, const Quad<float>& x) { shares()[warp()][i][lane()] = x; }

  // Warp i gets the sum for each lane's token i.
  MAMBA3_DEVICE Quad<float> take() {
    __syncthreads();  // publishes the shares, frees the other turn's, and follows every read of the batch's dtheta
    Quad<float> sum{};
#pragma unroll
    for (int w = 0; w < kTokenWarps; ++w) sum.add(shares()[w][warp()][lane()]);
    turn_ ^= 1;
    return sum;
  }

 private:
  using Shares = Quad<float>[kTokenWarps][kLaneTokens][32];

  MAMBA3_DEVICE Shares& shares() const {
    __shared__ Shares both[2];
    return both[turn_];
  }

  int turn_ = 0;
};

// The tokens that one sequence has in one interval, for one head. The `Usual` call has up to two units a head, no
// earlier key block, and angles that move by quads, so that no branch lies between its loads.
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
  const float dowed = opens && start ? start->later : 0;  // of the weight of the initial state's key

  float level = 0;       // its gradient's sum over the tokens behind
  float correction = 0;  // of that sum, for each unit of a term's square

  MAMBA3_DEVICE void run() {
    load_scalars();
    __syncwarp();  // publishes them
    if (Usual || p.Na > 0) sweep_angles();
    __syncwarp();  // publishes the angles' share of dt's gradient
    for (int base = (tokens - 1) / 32 * 32; base >= 0; base -= 32) step_scalars(base);
    __syncwarp();  // frees the scalars
  }

 private:
  using Angles = Quad<Element<D>>;

  // What is kept of each token, so that its sums are loaded once.
  struct alignas(16) Scalars {
    float dt, ddt;
    float dlevel, square;  // the gradient of its level, and the size of the two terms whose difference that is
  };

  static MAMBA3_DEVICE Scalars* scalars() {
    __shared__ Scalars tokens[kTokenWarps][kLongestPiece];
    return tokens[warp()];
  }

  MAMBA3_DEVICE const Ends* ends_of(int row) const {
    return g.ends && row != kNoRow ? g.ends + int64_t{row} * p.H + head : nullptr;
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

  // Also returns the gradient of trap.
  MAMBA3_DEVICE Scalars load_token(int t, float& dtrap) const {
    const int position = first.start + t;
    const bool preceded = t > 0 || !opens;
    const float dt = read(p.in.dt, first.batch, head, position), trap = read(p.in.trap, first.batch, head, position);
    const float weight = p.weights[int64_t{head} * p.tokens + first_token(p, first) + t].later;
    const float dlater = of_head(g.sums.later, t), dnow = dlater + of_head(g.sums.self, t);
    const float earlier = of_head(g.sums.later, t - preceded), dbefore = preceded ? earlier : dowed;
    const float as_query = of_head(g.sums.level, t), as_key = weight * dlater;
    const float now = sigmoid(trap), before = sigmoid(-trap);
    dtrap = dt * now * before * (dnow - dbefore);
    return {dt, now * dnow + before * dbefore, as_query - as_key, as_query * as_query + as_key * as_key};
  }

  // The level's sum is known at both ends of the piece. What the terms between miss of that difference is their
  // rounding, which is given back to each in proportion to its square.
  MAMBA3_DEVICE void load_scalars() {
    constexpr int kBatch = Usual ? 4 : 1;  // a lane's tokens in flight at once
    const auto of_level = [](const BoundaryProducts& share) { return share.level[0] + share.level[1]; };
    const float at_start = !opens ? boundary(interval, of_level) : start ? start->level_at_start : 0;
    level = !closes ? boundary(interval + 1, of_level) : end ? end->level_at_end : 0;
    float sum = 0, squares = 0;
    for (int base = lane(); base < tokens; base += 32 * kBatch) {
      Scalars own[kBatch];
      float dtrap[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) own[i] = load_token(min(base + 32 * i, tokens - 1), dtrap[i]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int t = base + 32 * i;
        if (t >= tokens) break;
        sum += own[i].dlevel, squares += own[i].square, scalars()[t] = own[i];
        if (present) put(adds(), dtrap[i], g.trap, first.batch, head, first.start + t);
      }
    }
    correction = (at_start - level - sum_lanes(sum)) / sum_lanes(squares);
    if (!(fabsf(correction) < INFINITY)) correction = 0;
  }

  MAMBA3_DEVICE bool adds() const { return !Usual && continues(p); }

  // A lane's quad, from the piece's first token on.
  struct Columns {
    int pair;
    const Element<D>* angles;
    Element<D>* gradients;
    Quad<float>* dtheta;  // of the head's first unit
  };

  MAMBA3_DEVICE Columns find_columns(const QuadPlace& place) const {
    const int pair = place.read_pair(p.Na);
    const auto of = [&](const Values& t) {
      return static_cast<Element<D>*>(t.data) + offset(t, first.batch, first.start, head, pair);
    };
    const int64_t row = pairs_offset(p, head * p.head_units, pair / kPanelPairs, first_token(p, first));
    return {pair, of(p.in.angles), of(g.angles),
            reinterpret_cast<Quad<float>*>(g.sums.dtheta + row + pair % kPanelPairs)};
  }

  // Units are counted from the head's first.
  MAMBA3_DEVICE Quad<float>& dtheta(const Columns& columns, int unit, int t) const {
    return (columns.dtheta + pairs_offset(p, unit, 0, 0) / 4)[t * (kPanelPairs / 4u)];
  }

  // The usual stride has 32 bits.
  template <class Value>
  static MAMBA3_DEVICE Value* at_token(Value* first, const Values& tensor, int t) {
    return first + (Usual ? static_cast<int>(tensor.stride[1]) * int64_t{t} : tensor.stride[1] * t);
  }

  MAMBA3_DEVICE Angles load_angles(const Columns& columns, int t) const {
    const Element<D>* const row = at_token(columns.angles, p.in.angles, t);
    return Usual ? *reinterpret_cast<const Angles*>(row) : gather_quad(row, p.in.angles.stride[3], p.Na - columns.pair);
  }

  MAMBA3_DEVICE void store_gradients(const Quad<float>& gradients, const Columns& columns, int t) const {
    Element<D>* const row = at_token(columns.gradients, g.angles, t);
    Angles quad;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      quad.x[j].set(gradients.x[j]);
      if (!Usual && columns.pair + j < p.Na) row[j * g.angles.stride[3]] = quad.x[j];
    }
    if constexpr (Usual) *reinterpret_cast<Angles*>(row) = quad;
  }

  MAMBA3_DEVICE void sweep_angles() const {
    const QuadPlace place(p.Na);
    Quad<float> behind;  // dtheta's sum over the tokens behind the batch
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int pair = min(place.pair + j, p.Na - 1);
      behind.x[j] = !end ? 0 : closes ? end->dtheta_at_end[pair] : end->dtheta_inside[pair];
      if (!closes)
        behind.x[j] -= boundary(interval + 1, [&](const BoundaryProducts& share) { return share.dtheta[pair]; });
    }
    const Columns columns = find_columns(place);
    for (int base = (tokens - 1) & -place.batch; base >= 0; base -= place.batch)
      step_angles(place, columns, base + place.token, behind);
  }

  // This lane's tokens start at `own`.
  MAMBA3_DEVICE void step_angles(const QuadPlace& place, const Columns& columns, int own, Quad<float>& behind) const {
    const int live = place.pair < p.Na ? tokens - own : 0;
    Angles raw[kLaneTokens];
    Quad<float> sums[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int t = min(own + i, tokens - 1);
      raw[i] = load_angles(columns, t), sums[i] = dtheta(columns, 0, t);
    }
#pragma unroll 1
    for (int unit = 1; unit < p.head_units; ++unit) {
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) sums[i].add(dtheta(columns, unit, min(own + i, tokens - 1)));
    }
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) sums[i] = i < live ? sums[i] : Quad<float>{};
    place.add_later(sums, behind);

    float ddt[kLaneTokens] = {};
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const float dt = 4 * kPi * scalars()[min(own + i, tokens - 1)].dt;
      Quad<float> gradients;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // |tanh| = above - below and 1 - tanh^2 = 4 above below, which keeps its accuracy where tanh saturates.
        const float angle = raw[i].x[j].get(), small = fast_exp2(-2 * kLog2e * fabsf(angle));
        const float above = fast_reciprocal(1 + small), below = small * above;
        if (place.pair + (Usual ? 0 : j) < p.Na) ddt[i] += sums[i].x[j] * copysignf(above - below, angle);
        gradients.x[j] = sums[i].x[j] * dt * above * below;
      }
      if constexpr (SharedAngles) {
        head_sum.put(i, present ? gradients : Quad<float>{});
      } else {
        if (i < live) store_gradients(gradients, columns, own + i);
      }
    }
    if constexpr (SharedAngles) {
      Quad<float> sum = head_sum.take();
      // A sweep that still runs may add zeros here, which would flush a subnormal sum on some runs only.
#pragma unroll
      for (float& x : sum.x) x = fabsf(x) < 0x1p-126f ? 0 : x;
      if (warp() < live) dtheta(columns, -(head % kTokenWarps) * p.head_units, own + warp()) = sum;
    }
#pragma unroll 1
    for (int apart = 1; apart < place.width; apart *= 2) {
#pragma unroll
      for (float& sum : ddt) sum += __shfl_xor_sync(kAllLanes, sum, apart);
    }
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (place.pair == 0 && i < live) scalars()[own + i].ddt += kPi * ddt[i];
    }
  }

  // A lane takes a token.
  MAMBA3_DEVICE void step_scalars(int base) {
    const bool live = base + lane() < tokens;
    const int t = min(base + lane(), tokens - 1), position = first.start + t;
    const Scalars own = scalars()[t];
    float dlevel = !live ? 0 : correction == 0 ? own.dlevel : fmaf(correction, own.square, own.dlevel);
#pragma unroll
    for (int apart = 1; apart < 32; apart *= 2) {
      const float behind = __shfl_down_sync(kAllLanes, dlevel, apart);
      if (lane() + apart < 32) dlevel += behind;
    }
    dlevel += level;
    level = __shfl_sync(kAllLanes, dlevel, 0);
    if (!present || !live) return;
    put(adds(), t > 0 || !opens || (p.in.initial.ssm && start) ? dlevel : 0, g.adt, first.batch, head, position);
    put(adds(), own.ddt, g.dt, first.batch, head, position);
  }
};

template <Dtype D, bool SharedAngles, bool Usual>
__global__ void __launch_bounds__(32 * kTokenWarps, kTokenBlocksPerSm)
    token_gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ TokenGradients g,
                           const __grid_constant__ Follower follower) {
  Follower::Task task;
  if (!follower.start(task, [&] { return p.intervals; })) return;
  const int interval = task.item, head = task.nth * kTokenWarps + warp();
  const bool present = head < p.H;
  if (!SharedAngles && !present) return;
  HeadSum head_sum;
  const int end = p.interval_chunk[interval + 1];
  for (int index = p.interval_chunk[interval]; index < end;) {
    const int begin = index, own_head = min(head, p.H - 1);
    const Chunk first = p.chunks[index];
    index = min(end, p.first_chunk[first.sequence + 1]);
    const Chunk last = p.chunks[index - 1];
    // Each unit must have swept three chunks, which may lie in three segments: the one before the piece, for its last
    // token; the piece's first, which is swept last; and the one after the piece, for its boundary products.
    follower.await_each(3 * p.head_units, [&](int i) {
      const int needed = i % 3 == 0   ? begin - !enters_sequence<false>(first)
                         : i % 3 == 1 ? begin
                                      : index - leaves_sequence<false>(last);
      follower.await(p, own_head * p.head_units + i / 3, needed, p.chunks[needed], SweepProgress::kLag);
    });
    Piece<D, SharedAngles, Usual>{p, g, head_sum, own_head, interval, present, first, last}.run();
  }
}

template <Dtype D, bool SharedAngles, bool Usual>
cudaError_t launch_pieces(const Follower& follower, const Problem& p, const TokenGradients& g, cudaStream_t stream) {
  return launch_dependent<token_gradients_kernel<D, SharedAngles, Usual>>(follower.blocks(), 32 * kTokenWarps, 0,
                                                                          stream, p, g, follower);
}

// A warp takes one token. Those past the last offset of cu_seqlens have their zeros already.
__global__ void __launch_bounds__(32 * kTokenWarps)
    shared_angles_kernel(const __grid_constant__ Problem p, const __grid_constant__ TokenGradients g) {
  await_primary();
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

cudaError_t token_gradients(const Problem& p, const TokenGradients& g, const SweepProgress& progress,
                            cudaStream_t stream) {
  const bool shared = p.H > 1 && p.Na > 0 && g.angles.stride[2] == 0;
  const bool by_quads = p.Na > 0 && moves_by_quads(p.in.angles, p.Na) && (shared || moves_by_quads(g.angles, p.Na));
  const Follower follower(p, progress, Follower::intervals(p, progress, head_groups(p)));
  const cudaError_t error = pick_dtype(p.in.angles.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    const bool usual = by_quads && p.head_units <= 2 && !continues(p);
    const auto start = usual ? (shared ? launch_pieces<D, true, true> : launch_pieces<D, false, true>)
                             : (shared ? launch_pieces<D, true, false> : launch_pieces<D, false, false>);
    return start(follower, p, g, stream);
  });
  if (error != cudaSuccess || !shared) return error;
  return launch_dependent<shared_angles_kernel>((p.tokens + kTokenWarps - 1) / kTokenWarps, 32 * kTokenWarps, 0, stream,
                                                p, g);
}

}  // namespace mamba3
