// A sequence's new tokens: from the call's inputs to entries of the ring, and queries in shared memory.
//
// The warps have different jobs until all has arrived: the rotations, the weights, fetching q and k, and fetching v
// and z. Then each takes a column, which is one rank of one token, with q in its first half and k in its second.
#pragma once

#include "delayed/ring.cuh"
#include "step/pieces.cuh"
#include "step/rotation.cuh"

namespace mamba3 {

// A division by a number that the host knows, of one below 2^31.
struct Divider {
  uint32_t factor, shift = 31;

  explicit Divider(uint32_t divisor) {
    while (uint64_t{1} << (shift - 31) < divisor) ++shift;
    factor = ((uint64_t{1} << shift) + divisor - 1) / divisor;
  }
  MAMBA3_DEVICE int operator()(uint32_t x) const { return uint64_t{x} * factor >> shift; }
};

// ops/delayed/cuda.py bounds `bytes`.
struct StepLayout : RingLayout {
  Divider by_heads, by_group_size;
  int marks_ahead, pages_ahead;  // in sequences, how far a block prefetches for later ones; 0 is not at all
  int score_stride, score_bytes;
  int queries, gates, mimo_o, mimo_z, earlier, last_angles, rotations, weights, scores, squares;

  StepLayout(const DelayedStep& s, int l2_bytes)
      : RingLayout(s.pool), by_heads(s.pool.H), by_group_size(s.pool.H / s.G) {
    const int P = s.pool.P, N = s.pool.N, ranks = 1 << page.rank_shift, columns = s.longest * ranks;
    marks_ahead = 1024 / s.pool.H + 1;                    // an H100 holds some 900 blocks
    pages_ahead = l2_bytes / 6 / (2 * P * N) / s.pool.H;  // a larger share of L2 is evicted before its use
    if (s.sequences < 3 * pages_ahead) pages_ahead = 0;
    score_stride = round_up(page.entries, 16) + kRowPadding;
    score_bytes = columns * ranks * score_stride * page.key_bytes;
    queries = take(columns * (N + kRowPadding) * page.key_bytes);
    gates = take(s.longest * P * bytes_of(s.pool.dtype));
    mimo_o = take(ranks * P * 4), mimo_z = take(ranks * P * 4);
    earlier = take(page.entries * sizeof(Scalars)), last_angles = take(page.angle_count * 4);
    rotations = take(s.longest * page.angle_count * sizeof(Rotation));
    weights = take(s.longest * 32 * 4);
    scores = take(score_bytes), squares = take(kRingWarps * round_up(columns, 8) * 4);
  }
};

constexpr int kStateLane = 31;  // where a token's weights have the state's, past any entry's
constexpr int kSkipLane = 30;   // where they have D
constexpr int kWeightWarp = 1, kKeyWarp = 2, kValueWarp = 3;

// The tokens are `first` to `first + T` of one batch row.
struct Span {
  int batch, first, T;
};

// An element of any dtype, or zero if it is not wanted. Unlike `read`, this waits for nothing until `get`.
struct LoadedNumber {
  uint32_t low = 0, high = 0;

  MAMBA3_DEVICE LoadedNumber() {}
  MAMBA3_DEVICE LoadedNumber(bool wanted, const void* data, Dtype dtype, int64_t at) {
    const int wide = dtype == Dtype::Float32;
    const uint16_t* const halves = static_cast<const uint16_t*>(data) + (at << wide);
    if (wanted) low = halves[0], high = halves[wide];
  }
  MAMBA3_DEVICE float get(Dtype dtype) const {
    return dtype == Dtype::Float16 ? F16::unpack(low).x
                                   : __uint_as_float(high << 16 | (dtype == Dtype::Float32 ? low : 0));
  }
};

// Four adjacent elements, as they were loaded. Those of an absent parameter are zeros.
template <Dtype D>
struct Four {
  typename Piece<D>::Bits bits;

  MAMBA3_DEVICE Four() {}
  MAMBA3_DEVICE explicit Four(const void* at) : bits(*static_cast<const decltype(bits)*>(at)) {}
  MAMBA3_DEVICE Four(const Parameter& t, int64_t at)
      : bits(load_if(t.data, reinterpret_cast<const decltype(bits)*>(static_cast<const Element<D>*>(t.data) + at))) {}
  MAMBA3_DEVICE void get(float (&x)[4], Dtype = D) const { Piece<D>::get(bits, x); }
};

// The same, of a dtype that is known only at run time.
struct AnyFour {
  uint4 bits;

  MAMBA3_DEVICE AnyFour() {}
  MAMBA3_DEVICE AnyFour(const Parameter& t, int64_t at)
      : bits(load_vector_if(t.data, t.dtype == Dtype::Float32,
                            static_cast<const char*>(t.data) + at * bytes_of(t.dtype))) {}
  MAMBA3_DEVICE void get(float (&x)[4], Dtype dtype) const {
    if (dtype == Dtype::Float32) return from_bits(bits, x);
    if (dtype == Dtype::Float16) return Piece<Dtype::Float16>::get({bits.x, bits.y}, x);
    Piece<Dtype::Bfloat16>::get({bits.x, bits.y}, x);
  }
};

template <class F>
struct Tokens {
  using Key = typename Ring<F>::Key;
  // A lane takes octets of a vector: four pairs, whose eight columns are two sides of four.
  static constexpr int kOctets = F::kN == 128 ? 1 : 2;
  static constexpr Dtype kKeys = F::kNarrow ? Dtype::Bfloat16 : Dtype::Float32;

  const DelayedStep& s;
  const StepLayout& layout;
  const Ring<F>& ring;
  const int head;
  const Span span;
  const int P = ring.P, N = ring.N, ranks = ring.ranks, T = span.T, columns = T << ring.rank_shift;
  const int half = lane() / 16, own = lane() % 16;

  MAMBA3_DEVICE Key* query(int column) const { return shared_at<Key>(layout.queries) + column * (N + kRowPadding); }
  MAMBA3_DEVICE char* gates(int t) const { return shared_at<char>(layout.gates) + t * P * bytes_of(ring.dtype); }
  MAMBA3_DEVICE float* weights(int t) const { return shared_at<float>(layout.weights) + 32 * t; }
  MAMBA3_DEVICE float& skip() const { return weights(0)[kSkipLane]; }
  MAMBA3_DEVICE Rotation* rotations(int t) const {
    return shared_at<Rotation>(layout.rotations) + t * layout.page.angle_count;
  }

  // ---- What does not depend on the tokens

  // dt's bias and D are loaded with the tokens' scalars, and so wait in L2.
  MAMBA3_DEVICE void fetch_parameters() const {
    if constexpr (!F::kUsual) {
      load_mimo();
    } else if (F::kMimo) {
      fetch_mimo(layout.mimo_v, s.mimo_v, 1), fetch_mimo(layout.mimo_o, s.mimo_o, 2),
          fetch_mimo(layout.mimo_z, s.mimo_z, 3);
    }
    if (ring_warp() != 0) return;
    const Values& t = s.scalars[s.kDtBias + lane() % 2];
    prefetch_to_l2_if(t.data, static_cast<const char*>(t.data) + head * t.stride[1] * bytes_of(t.dtype));
  }

  // This lane's share of one rank's bias, and of the norm's weight.
  struct KeyParameters {
    std::conditional_t<F::kUsual, Four<F::kParameters>, AnyFour> bias[kOctets][2];
    std::conditional_t<F::kUsual, Four<Dtype::Bfloat16>, AnyFour> weight[kOctets][2];
  };

  MAMBA3_DEVICE KeyParameters load_key_parameters(int r) const {
    const Parameter &bias = s.biases[half], &weight = s.key_weights[half];
    const int64_t first = (int64_t{head} * ring.R + min(r, ring.R - 1)) * N;
    KeyParameters loaded;
    each_side([&](int i, int side, int n) {
      loaded.bias[i][side] = {bias, first + n}, loaded.weight[i][side] = {weight, n};
    });
    return loaded;
  }

  MAMBA3_DEVICE void fetch_earlier(const Mark& mark) const {
    const float* const angles = ring.stored_angles(ring.position(mark, mark.count - 1));
    copy_async_4_if(has_angle(mark), shared_address(&last_angle()), angles + ring_thread());
    if (ring_warp() != kWeightWarp || lane() >= mark.count) return;
    copy_async_16(shared_address(&earlier()), &ring.stored_scalars(ring.position(mark, lane())), true);
  }

  // ---- The tokens, which follow `mark.count` entries

  // Starts the copies of q, k, v and z, as they are.
  MAMBA3_DEVICE void fetch_vectors(const Mark& mark) const {
    if (ring_warp() == kKeyWarp) {
      const Rows& rows = half ? s.k : s.q;
      const char* source = row(rows, span.batch, span.first, layout.by_group_size(head));
      Key* target = vector(mark.count, 0);
#pragma unroll 1
      for (int t = 0; t < T; ++t, source += rows.token, target += ranks * (N + kRowPadding)) {
        constexpr int kUnrolled = F::kUsual ? F::kR : 1;
#pragma unroll kUnrolled
        for (int r = 0; r < ranks; ++r)
          fetch_vector(target + r * (N + kRowPadding), source + min(r, ring.R - 1) * rows.rank, N);
      }
    } else if (ring_warp() == kValueWarp && (!half || s.z.data)) {
      const Rows& rows = half ? s.z : s.v;
      const char* source = row(rows, span.batch, span.first, head);
#pragma unroll 1
      for (int t = 0; t < T; ++t, source += rows.token)
        fetch_vector(half ? gates(t) : ring.values(mark.count + t), source, P);
    }
  }

  MAMBA3_DEVICE void prepare_scalars(const Mark& mark) const {
    const bool turns = 32 * ring_warp() < s.pool.Na;
    if (!turns && ring_warp() != kWeightWarp) return;
    // One load for all: a quarter of the warp takes each scalar, and a lane a token.
    const Values& source = own_scalar();
    const int64_t at = offset(source, span.batch, head, span.first + min(lane() % 8, T - 1));
    const LoadedNumber number(source.data, source.data, source.dtype, at);
    const Rates rates = load_rates(0);
    await_copies();
    const float loaded =
        source.data || lane() / 8 != s.kTrap ? number.get(source.dtype) : INFINITY;  // no trap is a whole step
    const auto scalar = [&](int which) {
      return __shfl_sync(kAllLanes, loaded, 8 * which + ((lane() - mark.count) & 7));
    };
    float dt = scalar(s.kDt) + __shfl_sync(kAllLanes, loaded, 8 * s.kDtBias);
    if (s.dt_softplus) dt = softplus(dt);
    dt = dt < s.dt_lowest ? s.dt_lowest : dt > s.dt_highest ? s.dt_highest : dt;
    if (turns) find_rotations(mark, dt, has_angle(mark) ? last_angle() : 0, rates);
    if (ring_warp() != kWeightWarp) return;
    const float decay = scalar(s.kDecay), trap = scalar(s.kTrap);
    Scalars entry{};
    if (lane() < mark.count) entry = earlier();
    if (lane() >= mark.count && lane() < mark.count + T) {
      entry = {log_decay(decay, dt), dt * sigmoid(trap), dt * sigmoid(-trap), 0};
      ring.stored_scalars(ring.position(mark, lane())) = entry;
    }
    find_weights(mark.count, entry);
    if (lane() == kSkipLane) skip() = loaded;
  }

  // Gives q and k their norm, bias and rotation in place, and stores the keys and values in the page. `parameters` are
  // those of the rank of the warp's first column.
  MAMBA3_DEVICE void prepare_vectors(const Mark& mark, KeyParameters parameters) const {
#pragma unroll 1
    for (int column = ring_warp(); column < columns; column += kRingWarps) {
      const int t = column >> ring.rank_shift, r = column & (ranks - 1);
      Key *const shared = vector(mark.count, column), *const stored =
                                                          ring.stored_key(ring.position(mark, mark.count + t), r);
      if (ranks > kRingWarps && column >= kRingWarps) parameters = load_key_parameters(r);
      float x[kOctets][2][4] = {};
      each_side([&](int i, int side, int n) { load_raw(x[i][side], shared, n); });
      if (s.key_weights[0].data) normalize(x, parameters);
      if (!F::kNarrow) __syncwarp();  // a float16 vector grows over what other lanes have read
      each_side([&](int i, int side, int) {
        float bias[4];
        parameters.bias[i][side].get(bias, s.biases[half].dtype);
#pragma unroll
        for (int e = 0; e < 4; ++e) x[i][side][e] = r < ring.R ? x[i][side][e] + bias[e] : 0;
        if (side == 1 && 4 * (own + 16 * i) < s.pool.Na) rotate(x[i], rotations(t) + 4 * (own + 16 * i));
      });
      each_side([&](int i, int side, int n) {
        const auto bits = Piece<kKeys>::of(x[i][side]);
        using Bits = std::remove_const_t<decltype(bits)>;
        *reinterpret_cast<Bits*>(shared + n) = bits, store_if(half, reinterpret_cast<Bits*>(stored + n), bits);
      });
    }
    if (ring_warp() == kValueWarp) store_values(mark);
    // Once between two writes of the state.
    if (mark.count > 1) return;
#pragma unroll 1
    for (int i = ring_thread(); i < ranks * P; i += kRingThreads)
      ring.stored_mimo_v()[i] = ring.mimo(layout.mimo_v, 0, i);
  }

 private:
  static constexpr int kBatch = 4;  // tokens whose angles are loaded together
  struct Rates {
    LoadedNumber x[kBatch];
  };

  // Each thread copies these for itself: the scalars of its lane's entry, and its pair's angle before the tokens.
  MAMBA3_DEVICE Scalars& earlier() const { return shared_at<Scalars>(layout.earlier)[lane()]; }
  MAMBA3_DEVICE float& last_angle() const { return shared_at<float>(layout.last_angles)[ring_thread()]; }
  MAMBA3_DEVICE bool has_angle(const Mark& mark) const { return mark.count > 0 && ring_thread() < s.pool.Na; }

  MAMBA3_DEVICE const Values& own_scalar() const { return s.scalars[lane() / 8 + (lane() == kSkipLane)]; }

  MAMBA3_DEVICE Key* vector(int count, int column) const {
    return half ? ring.key((count << ring.rank_shift) + column) : query(column);
  }

  // Calls body(octet, side, first column) on this lane's share of a vector.
  template <class Body>
  MAMBA3_DEVICE void each_side(Body body) const {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int octet = own + 16 * i, first = s.interleaved ? 8 * octet : 4 * octet;
      if (F::kN == 128 || 8 * octet < N) body(i, 0, first), body(i, 1, first + (s.interleaved ? 4 : N / 2));
    }
  }

  MAMBA3_DEVICE void load_raw(float (&x)[4], const void* vector, int n) const {
    const char* const at = static_cast<const char*>(vector) + n * bytes_of(ring.dtype);
    if (F::kNarrow) return Four<Dtype::Bfloat16>(at).get(x);
    ring.dtype == Dtype::Float32 ? Four<Dtype::Float32>(at).get(x) : Four<Dtype::Float16>(at).get(x);
  }

  MAMBA3_DEVICE void normalize(float (&x)[kOctets][2][4], const KeyParameters& parameters) const {
    float squares = 0;
    each_side([&](int i, int side, int) {
#pragma unroll
      for (int e = 0; e < 4; ++e) squares = fmaf(x[i][side][e], x[i][side][e], squares);
    });
    const float factor = fast_rsqrt(sum_lanes(squares, 16) * (1.0f / N) + s.norm_eps);
    each_side([&](int i, int side, int) {
      float weight[4];
      parameters.weight[i][side].get(weight, s.key_weights[half].dtype);
#pragma unroll
      for (int e = 0; e < 4; ++e) x[i][side][e] *= factor * weight[e];
    });
  }

  MAMBA3_DEVICE void rotate(float (&x)[2][4], const Rotation* four) const {
    float turns[2][4];
    load_piece(turns[0], &four[0].cos), load_piece(turns[1], &four[2].cos);
    const auto turn = [&](int pair, float& a, float& b) {
      const float2 turned = Rotation{turns[pair / 2][pair % 2 * 2], turns[pair / 2][pair % 2 * 2 + 1]}.apply(a, b);
      a = turned.x, b = turned.y;
    };
    if (s.interleaved) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) turn(pair, x[pair / 2][pair % 2 * 2], x[pair / 2][pair % 2 * 2 + 1]);
    } else {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) turn(pair, x[0][pair], x[1][pair]);
    }
  }

  MAMBA3_DEVICE Rates load_rates(int first) const {
    const int64_t at = offset(s.angles, span.batch, span.first + first, head, ring_thread());
    Rates rates;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      rates.x[i] = {ring_thread() < s.pool.Na && first + i < T, s.angles.data, s.angles.dtype,
                    at + i * s.angles.stride[1]};
    }
    return rates;
  }

  // A thread takes a pair. The lane of a token's entry has its `dt`. A narrow pool's keys hide the fast functions'
  // error.
  MAMBA3_DEVICE void find_rotations(const Mark& mark, float dt, float theta, Rates rates) const {
    const int pair = ring_thread();
#pragma unroll 1
    for (int t = 0; t < T; ++t) {
      if (t == kBatch) rates = load_rates(t);
      theta += kPi * tanhf(rates.x[0].get(s.angles.dtype)) * __shfl_sync(kAllLanes, dt, mark.count + t);
#pragma unroll
      for (int i = 1; i < kBatch; ++i) rates.x[i - 1] = rates.x[i];
      theta = pair < s.pool.Na ? wrapped_angle(theta) : 0;
      if (pair >= layout.page.angle_count) continue;
      ring.stored_angles(ring.position(mark, mark.count + t))[pair] = theta;
      Rotation rotation{__cosf(theta), __sinf(theta)};
      if (!F::kNarrow) sincospif(theta * (1 / kPi), &rotation.sin, &rotation.cos);
      rotations(t)[pair] = rotation;
    }
  }

  MAMBA3_DEVICE float log_decay(float x, float dt) const {
    if (s.decay != Decay::RawRate) return s.decay == Decay::Adt ? x : x * dt;
    const float rate = x >= 0 ? 1 + x : fast_reciprocal(1 - x);
    return -(rate < s.A_floor ? s.A_floor : rate) * dt;
  }

  MAMBA3_DEVICE void find_weights(int count, Scalars entry) const {
    const Decays decays(count, entry.adt);
    const float closed = entry.now + __shfl_down_sync(kAllLanes, entry.late, 1), step = fast_exp2(kLog2e * entry.adt);
    float decay = lane() == kStateLane ? decays.state : decays.entry;
#pragma unroll 1
    for (int last = count; last < count + T; ++last) {
      weights(last - count)[lane()] = decay * (lane() == kStateLane ? 1 : lane() < last ? closed : entry.now);
      const float next = __shfl_sync(kAllLanes, step, last + 1);
      if (lane() <= last || lane() == kStateLane) decay *= next;
    }
  }

  MAMBA3_DEVICE void fetch_mimo(int target, const Parameter& t, int fetching_warp) const {
    constexpr int kBytes = F::kR * F::kP * bytes_of(F::kParameters);
    const char* const source = static_cast<const char*>(t.data) + int64_t{head} * kBytes;
    if (ring_warp() == fetching_warp) start_copy(shared_at<char>(target), source, kBytes, lane(), 32);
  }

  // As float32. An absent tensor gives ones, and the ranks that pad R get zeros.
  MAMBA3_DEVICE void load_mimo() const {
    const int size = ring.R * P;
#pragma unroll 1
    for (int i = 4 * ring_thread(); i < ranks * P; i += 4 * kRingThreads) {
      const int64_t at = int64_t{head} * size + min(i, size - 4);
      const AnyFour v(s.mimo_v, at), o(s.mimo_o, at), z(s.mimo_z, at);
      const auto store = [&](int target, const AnyFour& loaded, const Parameter& t) {
        float x[4];
        loaded.get(x, t.dtype);
#pragma unroll
        for (int e = 0; e < 4; ++e) x[e] = i >= size ? 0 : t.data ? x[e] : 1;
        shared_at<uint4>(target)[i / 4] = to_bits(x);
      };
      store(layout.mimo_v, v, s.mimo_v), store(layout.mimo_o, o, s.mimo_o), store(layout.mimo_z, z, s.mimo_z);
    }
  }

  // By half a warp.
  MAMBA3_DEVICE void fetch_vector(void* target, const char* source, int width) const {
    const int bytes = width * bytes_of(ring.dtype);
    const bool aligned = F::kUsual || reinterpret_cast<uintptr_t>(source) % 16 == 0;
    if (aligned) start_copy(target, source, bytes, own, 16);
#pragma unroll 2
    for (int i = own; !aligned && i < bytes / 2; i += 16)
      static_cast<uint16_t*>(target)[i] = reinterpret_cast<const uint16_t*>(source)[i];
  }

  // By one warp, of which a quarter takes a token.
  MAMBA3_DEVICE void store_values(const Mark& mark) const {
#pragma unroll 1
    for (int entry = mark.count + lane() / 8; entry < mark.count + T; entry += 4) {
      uint4* const target = reinterpret_cast<uint4*>(ring.stored_value(ring.position(mark, entry)));
#pragma unroll 1
      for (int i = lane() % 8; i < P * bytes_of(ring.dtype) / 16; i += 8)
        target[i] = reinterpret_cast<const uint4*>(ring.values(entry))[i];
    }
  }
};

}  // namespace mamba3
