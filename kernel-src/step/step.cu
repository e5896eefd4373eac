// One thread block takes one head of one sequence. The pass over its state is the whole cost, so the state is asked
// for first and arrives while the token's small vectors are prepared.
#include <cmath>

#include "device/values.cuh"
#include "device/warp.cuh"
#include "step.h"

namespace mamba3 {
namespace {

constexpr int kStepWarps = 4, kStepThreads = 32 * kStepWarps;
constexpr int kStepsPerSm = 4;  // limited by registers
constexpr int kRows = 8;        // of the state, that a warp has in flight
constexpr int kWidth = 4;       // columns a lane
constexpr float kTau = 6.28318530717959f;

// kWidth adjacent numbers of the state.
template <Dtype D>
struct Piece {
  uint2 bits;
  MAMBA3_DEVICE float4 get() const {
    const float2 low = Bf16::unpack(bits.x), high = Bf16::unpack(bits.y);
    return {low.x, low.y, high.x, high.y};
  }
  MAMBA3_DEVICE void set(const float (&x)[kWidth]) { bits = {Bf16::pack(x[0], x[1]), Bf16::pack(x[2], x[3])}; }
};

template <>
struct Piece<Dtype::Float32> {
  float4 value;
  MAMBA3_DEVICE float4 get() const { return value; }
  MAMBA3_DEVICE void set(const float (&x)[kWidth]) { value = {x[0], x[1], x[2], x[3]}; }
};

// One number for each rank. Ranks past R are zero.
template <int R>
struct alignas(4 * R) Ranks {
  float x[R];
};

constexpr int shared_bytes(const Step& s, int ranks) { return 3 * (s.N + s.P) * ranks * sizeof(float); }

template <Dtype D, int R>
class Head {
 public:
  MAMBA3_DEVICE Head(const Step& s, int batch, int head, int64_t slot)
      : s(s),
        batch(batch),
        head(head),
        slot(slot),
        ssm(static_cast<Element<D>*>(s.ssm.data) + offset(s.ssm, slot, head)) {}

  MAMBA3_DEVICE void run() const {
    const int row_lines = (s.N * static_cast<int>(sizeof(Element<D>)) + 127) / 128;
    for (int i = threadIdx.x; i < s.P * row_lines; i += kStepThreads) {
      prefetch_to_l2_if(true, ssm + i / row_lines * s.ssm.stride[2] + i % row_lines * (128 / sizeof(Element<D>)));
    }
    const float dt = read(s.dt, batch, head), trap = read(s.trap, batch, head), decay = expf(read(s.adt, batch, head));
    // The first warps take the pairs and the last ones the values.
    for (int pair = threadIdx.x; 2 * pair < s.N; pair += kStepThreads) prepare_pair(pair, dt);
    for (int i = kStepThreads - 1 - threadIdx.x; i < s.P; i += kStepThreads) {
      prepare_value(i, decay * dt / (1 + expf(trap)), dt / (1 + expf(-trap)));
    }
    __syncthreads();
    for (int first = 0; first < s.N; first += 32 * kWidth) update(first + kWidth * lane(), decay);
    __syncthreads();
    finish();
  }

 private:
  MAMBA3_DEVICE void prepare_pair(int pair, float dt) const {
    const int group = head / (s.H / s.G);
    const int a = s.interleaved ? 2 * pair : pair, b = s.interleaved ? a + 1 : a + s.N / 2;
    float2 q[R], k[R], before[R];
#pragma unroll
    for (int i = 0; i < R; ++i) {
      const int r = min(i, s.R - 1);
      q[i] = {read(s.q, batch, r, group, a) + read(s.q_bias, head, r, a),
              read(s.q, batch, r, group, b) + read(s.q_bias, head, r, b)};
      k[i] = {read(s.k, batch, r, group, a) + read(s.k_bias, head, r, a),
              read(s.k, batch, r, group, b) + read(s.k_bias, head, r, b)};
      before[i] = {read(s.last_k, slot, r, head, a), read(s.last_k, slot, r, head, b)};
    }
    float cos = 1, sin = 0;
    if (pair < s.Na) {
      float angle = read(s.angle, slot, head, pair) + 0.5f * kTau * tanhf(read(s.angles, batch, head, pair)) * dt;
      angle = fmaf(-kTau, floorf(angle / kTau), angle);
      angle = angle < 0 || angle >= kTau ? 0 : angle;  // rounding at the seam
      write(angle, s.angle, slot, head, pair);
      sincosf(angle, &sin, &cos);
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Q(r)[a] = q[r].x * cos - q[r].y * sin, Q(r)[b] = q[r].x * sin + q[r].y * cos;
      const float2 key = {k[r].x * cos - k[r].y * sin, k[r].x * sin + k[r].y * cos};
      K(r)[a] = key.x, K(r)[b] = key.y;
      last_K(r)[a] = before[r].x, last_K(r)[b] = before[r].y;
      if (r < s.R) write(key.x, s.last_k, slot, r, head, a), write(key.y, s.last_k, slot, r, head, b);
    }
  }

  MAMBA3_DEVICE void prepare_value(int i, float last_weight, float weight) const {
    const float v = read(s.v, batch, head, i), before = read(s.last_v, slot, head, i), skip = read_or(0, s.D, head);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const float given = read_or(1, s.mimo_v, head, min(r, s.R - 1), i), mimo = r < s.R ? given : 0;
      X()[i].x[r] = weight * v * mimo, last_X()[i].x[r] = last_weight * before * mimo, Y()[i].x[r] = skip * v * mimo;
    }
    write(v, s.last_v, slot, head, i);
  }

  // Updates this lane's columns, and adds their share of Q S^T to Y. A warp keeps the same rows in every call.
  MAMBA3_DEVICE void update(int column, float decay) const {
    const bool exists = column < s.N;
    float q[R][kWidth], k[R][kWidth], last_k[R][kWidth];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const auto load = [&](float (&x)[kWidth], const float* row) {
        const float4 four = exists ? *reinterpret_cast<const float4*>(row + column) : float4{};
        x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
      };
      load(q[r], Q(r)), load(k[r], K(r)), load(last_k[r], last_K(r));
    }
    for (int first = kRows * warp(); first < s.P; first += kRows * kStepWarps) {
      const auto at = [&](int i) { return reinterpret_cast<Piece<D>*>(ssm + (first + i) * s.ssm.stride[2] + column); };
      Piece<D> pieces[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (exists) pieces[i] = *at(i);
      }
      float sums[kRows * R] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Ranks<R> now = X()[first + i], before = last_X()[first + i];
        const float4 old = pieces[i].get();
        float S[kWidth] = {decay * old.x, decay * old.y, decay * old.z, decay * old.w};
#pragma unroll
        for (int n = 0; n < kWidth; ++n) {
#pragma unroll
          for (int r = 0; r < R; ++r) S[n] = fmaf(now.x[r], k[r][n], fmaf(before.x[r], last_k[r][n], S[n]));
#pragma unroll
          for (int r = 0; r < R; ++r) sums[i * R + r] = fmaf(q[r][n], S[n], sums[i * R + r]);
        }
        pieces[i].set(S);
        if (exists) *at(i) = pieces[i];
      }
      sum_and_deal<kRows * R, 1>(sums);
      constexpr int kCopies = 32 / (kRows * R);  // lanes that are dealt the same sum
      if (lane() % kCopies == 0) Y()[first + lane() / kCopies / R].x[lane() / kCopies % R] += sums[0];
    }
  }

  // The norm, the gate and the sum over ranks.
  MAMBA3_DEVICE void finish() const {
    float factor[R];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      float squares = 0;
      for (int i = lane(); s.norm_weight.data && i < s.P; i += 32) squares += Y()[i].x[r] * Y()[i].x[r];
      factor[r] = s.norm_weight.data ? 1 / sqrtf(sum_lanes(squares) / s.P + s.norm_eps) : 1;
    }
    for (int i = threadIdx.x; i < s.P; i += kStepThreads) {
      const float z = read_or(0, s.z, batch, head, i), weight = read_or(1, s.norm_weight, head, i);
      float y = 0;
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const int given = min(r, s.R - 1);
        const float x = z * read_or(1, s.mimo_z, head, given, i),
                    gate = s.z.data ? x * fast_reciprocal(1 + expf(-x)) : 1;
        const float term = Y()[i].x[r] * factor[r] * gate * read_or(1, s.mimo_o, head, given, i);
        y += r < s.R ? term : 0;
      }
      write(y * weight, s.y, batch, head, i);
    }
  }

  // Shared memory. X and last_X carry their weights, and the latter the decay too.
  MAMBA3_DEVICE float* Q(int r) const { return reinterpret_cast<float*>(dynamic_shared()) + r * s.N; }
  MAMBA3_DEVICE float* K(int r) const { return Q(R + r); }
  MAMBA3_DEVICE float* last_K(int r) const { return Q(2 * R + r); }
  MAMBA3_DEVICE Ranks<R>* X() const { return reinterpret_cast<Ranks<R>*>(Q(3 * R)); }
  MAMBA3_DEVICE Ranks<R>* last_X() const { return X() + s.P; }
  MAMBA3_DEVICE Ranks<R>* Y() const { return X() + 2 * s.P; }

  const Step& s;
  const int batch, head;
  const int64_t slot;
  Element<D>* const ssm;
};

template <Dtype D, int R>
__global__ void __launch_bounds__(kStepThreads, kStepsPerSm) step_kernel(const __grid_constant__ Step s) {
  const int batch = blockIdx.x / s.H, head = blockIdx.x % s.H;
  const int64_t slot = s.indices ? read_index(s.indices, s.indices_wide, batch * s.indices_stride) : batch;
  if (slot >= 0 && slot < s.slots) return Head<D, R>(s, batch, head, slot).run();
  for (int i = threadIdx.x; i < s.P; i += kStepThreads) write(0, s.y, batch, head, i);
}

template <Dtype D>
cudaError_t launch_step(const Step& s, cudaStream_t stream) {
  const int ranks = s.R == 3 ? 4 : s.R;
  const auto kernel = ranks == 1 ? step_kernel<D, 1> : ranks == 2 ? step_kernel<D, 2> : step_kernel<D, 4>;
  return launch(kernel, int64_t{s.B} * s.H, kStepThreads, shared_bytes(s, ranks), stream, s);
}

}  // namespace

cudaError_t step(const Step& s, cudaStream_t stream) {
  return s.ssm.dtype == Dtype::Float32 ? launch_step<Dtype::Float32>(s, stream)
                                       : launch_step<Dtype::Bfloat16>(s, stream);
}

}  // namespace mamba3
