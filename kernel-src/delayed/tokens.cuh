// A sequence's new tokens: from the call's inputs to entries of the ring, and queries in shared memory.
#pragma once

#include "delayed/ring.cuh"
#include "step/rotation.cuh"

namespace mamba3 {

// ops/delayed/cuda.py bounds `bytes`. A column is one rank of one new token.
struct StepLayout : RingLayout {
  int score_stride;
  int queries, gates, biases, key_weights, mimo_o, mimo_z, skip, norm_weight, rotations, weights, scores, squares;

  explicit StepLayout(const DelayedStep& s) : RingLayout(s.pool) {
    const int P = s.pool.P, N = s.pool.N, ranks = 1 << page.rank_shift, columns = s.longest * ranks;
    score_stride = round_up(page.entries * ranks, 16) + kRowPadding;
    queries = take(columns * (N + kRowPadding) * page.key_bytes);
    gates = take(s.longest * P * bytes_of(s.pool.dtype));
    biases = take(2 * ranks * N * 4), key_weights = take(2 * N * 4);
    mimo_o = take(ranks * P * 4), mimo_z = take(ranks * P * 4), skip = take(P * 4), norm_weight = take(P * 4);
    rotations = take(s.longest * page.angle_count * sizeof(Rotation));
    weights = take(s.longest * 32 * 4);
    scores = take(columns * score_stride * 4), squares = take(kRingWarps * round_up(columns, 8) * 4);
  }
};

constexpr int kStateLane = 31;  // where a token's weights have the state's, past any entry's

// The tokens are `first` to `first + T` of one batch row.
struct Span {
  int batch, first, T;
};

template <class F>
struct Tokens {
  using Key = typename Ring<F>::Key;

  const DelayedStep& s;
  const StepLayout& layout;
  const Ring<F>& ring;
  const int head;
  const Span span;
  const int P = ring.P, N = ring.N, ranks = ring.ranks, T = span.T, columns = T << ring.rank_shift;
  const int half = lane() / 16, own = lane() % 16;  // half a warp takes a vector: q or v, and k or z

  MAMBA3_DEVICE Key* query(int column) const { return shared_at<Key>(layout.queries) + column * (N + kRowPadding); }
  MAMBA3_DEVICE char* gates(int t) const { return shared_at<char>(layout.gates) + t * P * bytes_of(ring.dtype); }
  MAMBA3_DEVICE float* weights(int t) const { return shared_at<float>(layout.weights) + 32 * t; }
  MAMBA3_DEVICE Rotation* rotations(int t) const {
    return shared_at<Rotation>(layout.rotations) + t * layout.page.angle_count;
  }

  MAMBA3_DEVICE void fetch_rank_parameters() const {
    fetch_ranks(layout.biases, s.q_bias, N, 0), fetch_ranks(layout.biases + ranks * N * 4, s.k_bias, N, 0);
    fetch_ranks(layout.mimo_v, s.mimo_v, P, 1), fetch_ranks(layout.mimo_o, s.mimo_o, P, 1);
    fetch_ranks(layout.mimo_z, s.mimo_z, P, 1);
  }

  MAMBA3_DEVICE void load_small_parameters() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < max(P, N); i += kRingThreads) {
      const int p = min(i, P - 1), n = min(i, N - 1);
      const float skip = read_or(0, s.D, head, p), norm = read_or(1, s.norm_weight, head, p);
      const float q = read_or(1, s.q_weight, n), k = read_or(1, s.k_weight, n);
      if (i < P) shared_at<float>(layout.skip)[i] = skip, shared_at<float>(layout.norm_weight)[i] = norm;
      if (i < N) shared_at<float>(layout.key_weights)[i] = q, shared_at<float>(layout.key_weights)[N + i] = k;
    }
  }

  // Starts the copies of q, k, v and z, as they are. The tokens follow `count` entries.
  MAMBA3_DEVICE void fetch_vectors(int count) const {
    const int group = head / (s.pool.H / s.G);
#pragma unroll 1
    for (int column = warp(); column < columns; column += kRingWarps) {
      const int t = column >> ring.rank_shift, r = min(column & (ranks - 1), ring.R - 1);
      fetch_vector(vector(count, column), row(half ? s.k : s.q, span.batch, span.first + t, group, r), N);
    }
#pragma unroll 1
    for (int t = (warp() + 2) % kRingWarps; t < T; t += kRingWarps) {
      if (half && !s.z.data) break;
      fetch_vector(half ? gates(t) : ring.values(count + t), row(half ? s.z : s.v, span.batch, span.first + t, head),
                   P);
    }
  }

  // What `prepare_scalars` needs from before these tokens.
  struct Earlier {
    Scalars scalars;
    float angle, dt_bias, A;
  };

  MAMBA3_DEVICE Earlier load_earlier(const Mark& mark, Scalars scalars) const {
    const bool turned = mark.count > 0 && threadIdx.x < s.pool.Na;
    const float angle = turned ? ring.stored_angles(ring.position(mark, mark.count - 1))[threadIdx.x] : 0;
    return {scalars, angle, read_or(0, s.dt_bias, head), read_or(0, s.A, head)};
  }

  // The first warps find the rotations, a pair a thread, and the last ones the weights, a token a warp.
  MAMBA3_DEVICE void prepare_scalars(const Mark& mark, const Earlier& earlier) const {
    constexpr int kBatch = 4;  // tokens whose angles are loaded together
    const int pair = threadIdx.x, first_weighed = kRingWarps - 1 - warp();
    const bool turns = 32 * warp() < s.pool.Na;
    if (!turns && first_weighed >= T) return;
    float rates[kBatch];
    const auto load_rates = [&](int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        rates[i] =
            pair < s.pool.Na && first + i < T ? read(s.angles, span.batch, span.first + first + i, head, pair) : 0;
      }
    };
    const int own_token = span.first + min(max(lane() - mark.count, 0), T - 1);
    float dt = read(s.dt, span.batch, head, own_token);
    const float adt = read_or(0, s.adt, span.batch, head, own_token);
    const float trap = read_or(INFINITY, s.trap, span.batch, head, own_token);
    load_rates(0);
    dt += earlier.dt_bias;
    if (s.dt_softplus) dt = softplus(dt);
    dt = dt < s.dt_lowest ? s.dt_lowest : dt > s.dt_highest ? s.dt_highest : dt;

    if (first_weighed < T) {
      Scalars scalars = earlier.scalars;
      if (lane() >= mark.count && lane() < mark.count + T) {
        scalars = {log_decay(adt, dt, earlier.A), dt * sigmoid(trap), dt * sigmoid(-trap), 0};
        if (first_weighed == 0) ring.stored_scalars(ring.position(mark, lane())) = scalars;
      }
#pragma unroll 1
      for (int t = first_weighed; t < T; t += kRingWarps) {
        const Weights w = weights_after(mark.count + t, false, scalars);
        weights(t)[lane()] = lane() == kStateLane ? w.state : w.entry;
      }
    }
    if (!turns) return;
    float theta = earlier.angle;
#pragma unroll 1
    for (int t = 0; t < T; ++t) {
      if (t > 0 && t % kBatch == 0) load_rates(t);
      theta += kPi * tanhf(rates[0]) * __shfl_sync(kAllLanes, dt, mark.count + t);
#pragma unroll
      for (int i = 1; i < kBatch; ++i) rates[i - 1] = rates[i];
      theta = pair < s.pool.Na ? wrapped_angle(theta) : 0;
      if (pair >= layout.page.angle_count) continue;
      ring.stored_angles(ring.position(mark, mark.count + t))[pair] = theta;
      Rotation rotation;
      sincospif(theta * (1 / kPi), &rotation.sin, &rotation.cos);
      rotations(t)[pair] = rotation;
    }
  }

  // Gives q and k their norm, bias and rotation in place, and stores the keys and values in the page. A lane takes
  // quads: two pairs, whose four columns are two vectors of two.
  MAMBA3_DEVICE void prepare_vectors(const Mark& mark) const {
    constexpr int kQuads = F::kN ? (F::kN + 63) / 64 : 4;
    const int apart = s.interleaved ? 2 : N / 2;
    const auto each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const int quad = own + 16 * i;
        if (F::kN == 64 * kQuads || 4 * quad < N) body(i, quad, s.interleaved ? 4 * quad : 2 * quad);
      }
    };
#pragma unroll 1
    for (int column = warp(); column < columns; column += kRingWarps) {
      const int t = column >> ring.rank_shift, r = column & (ranks - 1);
      Key *const shared = vector(mark.count, column), *const stored =
                                                          ring.stored_key(ring.position(mark, mark.count + t), r);
      const float* weight = shared_at<float>(layout.key_weights) + half * N;
      const float* bias = shared_at<float>(layout.biases) + (half * ranks + r) * N;
      float2 x[kQuads][2];
      float squares = 0;
      each([&](int i, int, int n) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const float2 raw = x[i][side] = raw_pair(shared, n + side * apart);
          squares = fmaf(raw.x, raw.x, fmaf(raw.y, raw.y, squares));
        }
      });
      const float factor = s.k_weight.data ? fast_rsqrt(sum_lanes(squares, 16) * fast_reciprocal(N) + s.norm_eps) : 1;
      if (!F::kNarrow) __syncwarp();  // a float16 vector grows over what other lanes have read
      each([&](int i, int quad, int n) {
        float2 y[2];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const auto at = [&](const float* parameter) {
            return *reinterpret_cast<const float2*>(parameter + n + side * apart);
          };
          const float2 w = at(weight), b = at(bias);
          y[side] = {fmaf(x[i][side].x * factor, w.x, b.x), fmaf(x[i][side].y * factor, w.y, b.y)};
        }
        if (2 * quad < s.pool.Na) rotate_quad(y, rotations(t) + 2 * quad, s.interleaved);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const float2 result = r < ring.R ? y[side] : float2{};
          store_pair(shared + n + side * apart, result);
          if (half) store_pair(stored + n + side * apart, result);
        }
      });
    }
#pragma unroll 1
    for (int t = kRingWarps - 1 - warp(); t < T; t += kRingWarps) {
      const int entry = mark.count + t;
      store_row(ring.stored_value(ring.position(mark, entry)), ring.values(entry), P * bytes_of(ring.dtype));
    }
    // Once between two writes of the state.
    if (mark.count <= 1 && warp() == 2) store_row(ring.stored_mimo_v(), ring.mimo_v(), ranks * P * 4);
  }

 private:
  MAMBA3_DEVICE Key* vector(int count, int column) const {
    return half ? ring.key((count << ring.rank_shift) + column) : query(column);
  }

  MAMBA3_DEVICE float log_decay(float adt, float dt, float A) const {
    if (!s.k_weight.data) return s.adt.data ? adt : A * dt;
    const float rate = adt >= 0 ? 1 + adt : fast_reciprocal(1 - adt);
    return -(rate < s.A_floor ? s.A_floor : rate) * dt;
  }

  // To float32 in shared memory, a rank a warp. The ranks that pad R get zeros.
  MAMBA3_DEVICE void fetch_ranks(int target, const Values& t, int width, float absent) const {
#pragma unroll 1
    for (int r = warp(); r < ranks; r += kRingWarps) {
      float* const shared = shared_at<float>(target) + r * width;
      const float* const source = static_cast<const float*>(t.data) + offset(t, head, r);
      const bool given = t.data && r < ring.R;
      if (given && t.dtype == Dtype::Float32 && t.stride[2] == 1 && is_aligned(source)) {
        start_copy(shared, source, 4 * width, lane(), 32);
        continue;
      }
#pragma unroll 1
      for (int i = lane(); i < width; i += 32) shared[i] = given ? read(t, head, r, i) : r < ring.R ? absent : 0;
    }
  }

  MAMBA3_DEVICE void fetch_vector(void* target, const char* source, int width) const {
    const int bytes = width * bytes_of(ring.dtype);
    if (is_aligned(source)) return start_copy(target, source, bytes, own, 16);
#pragma unroll 2
    for (int i = own; i < bytes / 2; i += 16)
      static_cast<uint16_t*>(target)[i] = reinterpret_cast<const uint16_t*>(source)[i];
  }

  static MAMBA3_DEVICE bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

  static MAMBA3_DEVICE void store_row(void* target, const void* source, int bytes) {
#pragma unroll 1
    for (int i = lane(); i < bytes / 16; i += 32) static_cast<uint4*>(target)[i] = static_cast<const uint4*>(source)[i];
  }

  MAMBA3_DEVICE float2 raw_pair(const void* vector, int n) const {
    if (ring.dtype == Dtype::Float32) return static_cast<const float2*>(vector)[n / 2];
    const uint32_t word = static_cast<const uint32_t*>(vector)[n / 2];
    return F::kNarrow ? Bf16::unpack(word) : F16::unpack(word);
  }

  static MAMBA3_DEVICE void store_pair(uint16_t* at, float2 x) {
    *reinterpret_cast<uint32_t*>(at) = Bf16::pack(x.x, x.y);
  }
  static MAMBA3_DEVICE void store_pair(float* at, float2 x) { *reinterpret_cast<float2*>(at) = x; }
};

}  // namespace mamba3
