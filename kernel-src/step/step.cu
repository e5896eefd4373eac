// A thread block takes one head of one sequence. The pass over its state is the whole cost, so the state is asked for
// first and arrives while the token's small vectors are prepared. No sum depends on the number of warps.
#include <algorithm>

#include "device/dependent_launch.cuh"
#include "device/launch.cuh"
#include "pools/slots.cuh"
#include "step/pieces.cuh"
#include "step/token.cuh"

namespace mamba3 {
namespace {

constexpr int kMostWarps = 4;
constexpr int kLoneWarps = 8;  // of a block that has an SM to itself
// So few ask for the first rows of a float32 state while the kernel ahead still runs.
constexpr unsigned kFewBlocks = 1024;
// Many float32 heads of one rank wait only for memory, which serves three blocks an SM a little faster than four.
constexpr int kLightBlocks = 3, kLightBytes = 75 * 1024;

struct Multiprocessors {
  int count, shared_bytes;
};

template <Dtype D, int R, bool Usual>
struct Pass {
  using Bits = typename Piece<D>::Bits;
  static constexpr int kRankLanes = 32 / R;  // that end up with the sums of one rank

  // Groups that L2 is asked for ahead: 4 KB. Twice that is slower, since an H100 has some 2,000 warps at work.
  static constexpr int kAhead = 16 / sizeof(Bits);

  const Token<R, Usual>& token;
  const Step& s = token.s;
  Element<D>* const ssm = static_cast<Element<D>*>(s.pool.ssm.data) + offset(s.pool.ssm, token.slot, token.head);
  const int stride = kRows * (blockDim.x / 32);  // between a warp's groups of rows

  // Asks L2 for the first 128 columns of one group.
  MAMBA3_DEVICE void prefetch(int first) const {
    const int column = lane() / kRows * (kLine / sizeof(Element<D>));
    prefetch_to_l2_if(first < s.P && column < s.N, ssm + (first + lane() % kRows) * s.pool.ssm.stride[2] + column);
  }

  // One group of this lane's columns.
  MAMBA3_DEVICE void load(Bits (&loaded)[kRows], int first, int column) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) loaded[i] = load_if(first < s.P && column < s.N, row(first, i, column));
  }

  // Updates them, and adds their share of Q S^T to Y.
  MAMBA3_DEVICE void update(const Bits (&loaded)[kRows], int first, int column, float decay) const {
    const bool exists = column < s.N;
    const int own = min(column, s.N - kWidth);
    Group S;
#pragma unroll
    for (int i = 0; i < kRows; ++i) Piece<D>::get(loaded[i], S[i]);
    apply(S, decay, first, own);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if constexpr (D == Dtype::Float32) {
        store_streaming_if(exists, row(first, i, column), Piece<D>::of(S[i]));
      } else {
        store_if(exists, row(first, i, column), Piece<D>::of(S[i]));
      }
    }
    read_out(S, first, own, exists);
  }

 private:
  using Group = float[kRows][kWidth];

  MAMBA3_DEVICE Bits* row(int first, int i, int column) const {
    const int64_t row_bytes = s.pool.ssm.stride[2] * sizeof(Element<D>);
    return reinterpret_cast<Bits*>(reinterpret_cast<char*>(ssm + column) + first * row_bytes + i * row_bytes);
  }

  MAMBA3_DEVICE void apply(Group& S, float decay, int first, int column) const {
    float k[R][kWidth], last_k[R][kWidth];
#pragma unroll
    for (int r = 0; r < R; ++r) load_piece(k[r], token.K(r) + column), load_piece(last_k[r], token.last_K(r) + column);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Ranks<R> now = token.X()[first + i], before = token.last_X()[first + i];
#pragma unroll
      for (int n = 0; n < kWidth; ++n) {
        S[i][n] *= decay;
#pragma unroll
        for (int r = 0; r < R; ++r) S[i][n] = fmaf(now.x[r], k[r][n], fmaf(before.x[r], last_k[r][n], S[i][n]));
      }
    }
  }

  MAMBA3_DEVICE void read_out(const Group& S, int first, int column, bool exists) const {
    // A lane takes the queries in its own order, so that the first steps of the sum over lanes need no selection.
    float q[R][kWidth], sums[kRows];
#pragma unroll
    for (int r = 0; r < R; ++r) load_piece(q[r], exists ? token.Q(r ^ lane() / kRankLanes) + column : token.zeros());
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float ranks[R] = {};
#pragma unroll
      for (int n = 0; n < kWidth; ++n) {
#pragma unroll
        for (int r = 0; r < R; ++r) ranks[r] = fmaf(q[r][n], S[i][n], ranks[r]);
      }
#pragma unroll
      for (int half = R / 2; half > 0; half /= 2) {
#pragma unroll
        for (int r = 0; r < half; ++r) ranks[r] += __shfl_xor_sync(kAllLanes, ranks[r + half], half * kRankLanes);
      }
      sums[i] = ranks[0];
    }
    sum_and_deal<kRows, 1, kRankLanes / 2>(sums);
    // Several lanes are dealt the same sum, or at R = 8 each lane two.
    const int dealt = lane() % kRankLanes * kRows;
#pragma unroll
    for (int i = 0; i * kRankLanes < kRows; ++i) {
      if (dealt % kRankLanes == 0) token.Y()[first + dealt / kRankLanes + i].x[lane() / kRankLanes] += sums[i];
    }
  }
};

// As many as the registers allow without spills.
template <Dtype D, int R, bool Usual>
constexpr int kBlocksAnSm = R == 8                                      ? 2
                            : R == 1 || (Usual && D == Dtype::Bfloat16) ? 4
                                                                        : 3;

// A `Lone` block has registers to spare, and its whole state is one group a warp. That it loads before all else.
template <Dtype D, int R, bool Usual, bool Lone>
__global__ void __launch_bounds__(32 * (Lone ? kLoneWarps : kMostWarps), Lone ? 1 : kBlocksAnSm<D, R, Usual>)
    step_kernel(const __grid_constant__ Step s) {
  if (!Lone) start_dependents();
  const int batch = blockIdx.x / s.H, head = blockIdx.x % s.H;
  // The slot may still change, which would only waste the request.
  if (Lone || (D == Dtype::Float32 && gridDim.x <= kFewBlocks)) {
    const Token<R, Usual> likely{s, batch, head, slot_of(s.slots, batch)};
    if (likely.slot != kPadding) Pass<D, R, Usual>{likely}.prefetch(kRows * warp());
  }
  await_primary();
  const int64_t slot = slot_of(s.slots, batch);
  if (slot == kPadding) {
    for (int i = threadIdx.x; i < s.P; i += blockDim.x) write(0, s.y, batch, head, i);
    return;
  }
  const Token<R, Usual> token{s, batch, head, slot};
  const Pass<D, R, Usual> pass{token};
  typename Piece<D>::Bits loaded[kRows];
  const float dt = read(s.dt, batch, head), adt = read(s.adt, batch, head), trap = read(s.trap, batch, head);
  if (Lone) pass.load(loaded, kRows * warp(), kWidth * lane());
#pragma unroll
  for (int i = 0; !Lone && i < pass.kAhead; ++i) pass.prefetch(kRows * warp() + i * pass.stride);
  if (threadIdx.x < kWidth) token.zeros()[threadIdx.x] = 0;
  // The first warps take the keys, in a lone block a rank each, and the last ones the values.
  float2 angles{};
  if (Lone && warp() < R && 4 * lane() < s.N) angles = token.template prepare_keys<1>(2 * lane(), warp(), dt);
#pragma unroll 1
  for (int pair = 2 * threadIdx.x; !Lone && 2 * pair < s.N; pair += 2 * blockDim.x) {
    token.store_angles(pair, token.template prepare_keys<R>(pair, 0, dt));
  }
#pragma unroll 1
  for (int column = 2 * (blockDim.x - 1 - threadIdx.x); column < s.P; column += 2 * blockDim.x) {
    token.prepare_values(column, adt, dt, trap);
  }
  const float decay = expf(adt);
  __syncthreads();  // publishes the token, and ends the reads of the angles
  if (Lone) start_dependents();
  if (Lone && warp() == 0) token.store_angles(2 * lane(), angles);
  if (Lone && kRows * warp() < s.P) pass.update(loaded, kRows * warp(), kWidth * lane(), decay);
  // A warp keeps the same rows in every part of the columns.
#pragma unroll 1
  for (int left = 0; !Lone && left < s.N; left += 32 * kWidth) {
#pragma unroll 1
    for (int first = kRows * warp(); first < s.P; first += pass.stride) {
      pass.load(loaded, first, left + kWidth * lane());
      pass.prefetch(first + pass.kAhead * pass.stride);
      pass.update(loaded, first, left + kWidth * lane(), decay);
    }
  }
  __syncthreads();  // publishes the rows' sums
  if (warp() == 0) token.finish();
}

template <Dtype D, int R, bool Usual>
cudaError_t launch_step(const Step& s, const Multiprocessors& sms, cudaStream_t stream) {
  constexpr int kWidest = R == 8 ? 256 : 512, kWarpsPerSm = 12;
  const int64_t heads = int64_t{s.B} * s.H;
  int bytes = token_bytes(s.P, s.N, R);
  if constexpr (Usual && R < 8) {
    const bool lone = heads <= sms.count && s.P <= kRows * kLoneWarps && s.N <= 32 * kWidth;
    if (lone) return launch_dependent<step_kernel<D, R, true, true>>(heads, 32 * kLoneWarps, bytes, stream, s);
  }
  constexpr bool kLight = D == Dtype::Float32 && R == 1;
  constexpr int kMostBytes = std::max(token_bytes(kWidest, kWidest, R), kLight * kLightBytes);
  const cudaError_t error = allow_shared<step_kernel<D, R, Usual, false>, kMostBytes>();
  if (error != cudaSuccess) return error;
  // More warps finish one head sooner and read memory in longer runs, but wait while one prepares the keys. That
  // counts once the device is full, unless memory is the only limit.
  const bool few = heads * kMostWarps <= kWarpsPerSm * sms.count;
  const int warps = few || kLight ? kMostWarps : 2;
  if (kLight && heads > 2 * kFewBlocks && s.P * s.N >= 64 * 128) {
    bytes = std::max(bytes, std::min(sms.shared_bytes / kLightBlocks - 1024, kLightBytes));  // a block reserves 1 KB
  }
  return launch_dependent<step_kernel<D, R, Usual, false>>(heads, 32 * warps, bytes, stream, s);
}

template <Dtype D, int R>
cudaError_t launch_step(const Step& s, const Multiprocessors& sms, cudaStream_t stream) {
  return (is_usual(s) ? launch_step<D, R, true> : launch_step<D, R, false>)(s, sms, stream);
}

template <Dtype D>
cudaError_t launch_step(const Step& s, const Multiprocessors& sms, cudaStream_t stream) {
  return (s.R == 1   ? launch_step<D, 1>
          : s.R == 2 ? launch_step<D, 2>
          : s.R <= 4 ? launch_step<D, 4>
                     : launch_step<D, 8>)(s, sms, stream);
}

}  // namespace

cudaError_t step(const Step& s, int device, cudaStream_t stream) {
  Multiprocessors sms;
  cudaError_t error = cudaDeviceGetAttribute(&sms.count, cudaDevAttrMultiProcessorCount, device);
  if (error != cudaSuccess) return error;
  error = cudaDeviceGetAttribute(&sms.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  if (error != cudaSuccess) return error;
  return s.pool.ssm.dtype == Dtype::Float32 ? launch_step<Dtype::Float32>(s, sms, stream)
                                            : launch_step<Dtype::Bfloat16>(s, sms, stream);
}

}  // namespace mamba3
