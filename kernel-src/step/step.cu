// A thread block takes one head of one sequence. The pass over its state is the whole cost, so the state is asked for
// first and arrives while the token's small vectors are prepared. No sum depends on the number of warps.
#include <algorithm>
#include <cstdlib>

#include "pools/slots.cuh"
#include "step/token.cuh"

namespace mamba3 {
namespace {

#ifndef REGS
#define REGS 2
#endif
constexpr int kMostWarps = 8;
constexpr int kRows = 8;    // of the state, that a warp has in flight
constexpr int kWidth = 4;   // columns a lane
constexpr int kLine = 128;  // bytes

// kWidth adjacent numbers of the state.
template <Dtype D>
struct Piece {
  using Bits = uint2;
  static MAMBA3_DEVICE float4 get(Bits bits) {
    const float2 low = Bf16::unpack(bits.x), high = Bf16::unpack(bits.y);
    return {low.x, low.y, high.x, high.y};
  }
  static MAMBA3_DEVICE Bits of(const float (&x)[kWidth]) { return {Bf16::pack(x[0], x[1]), Bf16::pack(x[2], x[3])}; }
};

template <>
struct Piece<Dtype::Float32> {
  using Bits = uint4;
  static MAMBA3_DEVICE float4 get(Bits bits) {
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)};
  }
  static MAMBA3_DEVICE Bits of(const float (&x)[kWidth]) {
    return {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
  }
};

template <Dtype D, int R>
struct Pass {
  using Bits = typename Piece<D>::Bits;
  static constexpr int kRankLanes = 32 / R;  // that end up with the sums of one rank

  const Token<R>& token;
  const Step& s = token.s;
  Element<D>* const ssm = static_cast<Element<D>*>(s.pool.ssm.data) + offset(s.pool.ssm, token.slot, token.head);
  const int stride = kRows * (blockDim.x / 32);  // between a warp's groups of rows

  // Asks L2 for the first 128 columns of one group.
  MAMBA3_DEVICE void prefetch(int first) const {
    const int column = lane() / kRows * (kLine / sizeof(Element<D>));
    prefetch_to_l2_if(first < s.P && column < s.N, ssm + (first + lane() % kRows) * s.pool.ssm.stride[2] + column);
  }

  // Updates this lane's columns, and adds their share of Q S^T to Y. A warp keeps the same rows in every call.
  MAMBA3_DEVICE void update(int column, float decay, int ahead) const {
    if (kRows * warp() >= s.P) return;
    const bool exists = column < s.N;
    const int64_t row_bytes = s.pool.ssm.stride[2] * sizeof(Element<D>);
    char* next = reinterpret_cast<char*>(ssm + column) + kRows * warp() * row_bytes;
    Bits pieces[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) pieces[i] = load_if(exists, reinterpret_cast<Bits*>(next + i * row_bytes));

    // A lane takes the queries in its own order, so that the first steps of the sum over lanes need no selection.
    float q[R][kWidth], k[R][kWidth], last_k[R][kWidth];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const auto load = [&](float (&x)[kWidth], const float* row) {
        const float4 four = exists ? *reinterpret_cast<const float4*>(row + column) : float4{};
        x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
      };
      load(q[r], token.Q(r ^ lane() / kRankLanes)), load(k[r], token.K(r)), load(last_k[r], token.last_K(r));
    }
#pragma unroll 1
    for (int first = kRows * warp(); first < s.P; first += stride) {
      char* here = next;
      next += stride * row_bytes;
      const bool more = exists && first + stride < s.P;
      if (ahead) prefetch(first + ahead * stride);
      float sums[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Ranks<R> now = token.X()[first + i], before = token.last_X()[first + i];
        const float4 old = Piece<D>::get(pieces[i]);
        float S[kWidth] = {decay * old.x, decay * old.y, decay * old.z, decay * old.w}, ranks[R] = {};
#ifndef NOROLL
        pieces[i] = load_if(more, reinterpret_cast<Bits*>(next + i * row_bytes));
#endif
#pragma unroll
        for (int n = 0; n < kWidth; ++n) {
#pragma unroll
          for (int r = 0; r < R; ++r) S[n] = fmaf(now.x[r], k[r][n], fmaf(before.x[r], last_k[r][n], S[n]));
#pragma unroll
          for (int r = 0; r < R; ++r) ranks[r] = fmaf(q[r][n], S[n], ranks[r]);
        }
        store_if(exists, reinterpret_cast<Bits*>(here + i * row_bytes), Piece<D>::of(S));
#pragma unroll
        for (int half = R / 2; half > 0; half /= 2) {
#pragma unroll
          for (int r = 0; r < half; ++r) ranks[r] += __shfl_xor_sync(kAllLanes, ranks[r + half], half * kRankLanes);
        }
        sums[i] = ranks[0];
      }
#ifdef NOROLL
#pragma unroll
      for (int i = 0; i < kRows; ++i) pieces[i] = load_if(more, reinterpret_cast<Bits*>(next + i * row_bytes));
#endif
      sum_and_deal<kRows, 1, kRankLanes / 2>(sums);
      constexpr int kCopies = kRankLanes / kRows;  // lanes that are dealt the same sum
      if (lane() % kCopies == 0) token.Y()[first + lane() % kRankLanes / kCopies].x[lane() / kRankLanes] += sums[0];
    }
  }
};

template <Dtype D, int R>
__global__ void __launch_bounds__(32 * kMostWarps, REGS)
    step_kernel(const __grid_constant__ Step s, int ahead, int start) {
  const int batch = blockIdx.x / s.H, head = blockIdx.x % s.H;
  const Token<R> token{s, batch, head, slot_of(s.slots, batch)};
  if (token.slot == kPadding) {
    for (int i = threadIdx.x; i < s.P; i += blockDim.x) write(0, s.y, batch, head, i);
    return;
  }
  const Pass<D, R> pass{token};
#pragma unroll 1
  for (int i = 0; i < start; ++i) pass.prefetch(kRows * warp() + i * pass.stride);
  const float dt = read(s.dt, batch, head), adt = read(s.adt, batch, head);
  // The first warps take the keys and the last ones the values.
#pragma unroll 1
  for (int pair = 2 * threadIdx.x; 2 * pair < s.N; pair += 2 * blockDim.x) token.prepare_keys(pair, dt);
  const float decay = expf(adt);
#pragma unroll 1
  for (int column = 2 * (blockDim.x - 1 - threadIdx.x); column < s.P; column += 2 * blockDim.x) {
    token.prepare_values(column, dt, decay);
  }
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < s.N; first += 32 * kWidth) pass.update(first + kWidth * lane(), decay, ahead);
  __syncthreads();
  if (warp() == 0) token.finish();
}

inline int knob(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

template <Dtype D, int R>
cudaError_t launch_step(const Step& s, int processors, cudaStream_t stream) {
  constexpr int kWidest = 512, kWarpsPerSm = 16;
  const cudaError_t error = allow_shared<step_kernel<D, R>>(token_bytes(kWidest, kWidest, R));
  if (error != cudaSuccess) return error;
  const int64_t heads = int64_t{s.B} * s.H;
  int warps = 1;
  while (warps < kMostWarps && 2 * warps * heads <= kWarpsPerSm * processors) warps *= 2;
  return launch(step_kernel<D, R>, heads, 32 * knob("W", warps), token_bytes(s.P, s.N, R), stream, s, knob("AHEAD", 2),
                knob("START", 2));
}

template <Dtype D>
cudaError_t launch_step(const Step& s, int processors, cudaStream_t stream) {
  return (s.R == 1 ? launch_step<D, 1> : s.R == 2 ? launch_step<D, 2> : launch_step<D, 4>)(s, processors, stream);
}

}  // namespace

cudaError_t step(const Step& s, int device, cudaStream_t stream) {
  int processors;
  const cudaError_t error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  if (error != cudaSuccess) return error;
  return s.pool.ssm.dtype == Dtype::Float32 ? launch_step<Dtype::Float32>(s, processors, stream)
                                            : launch_step<Dtype::Bfloat16>(s, processors, stream);
}

}  // namespace mamba3
