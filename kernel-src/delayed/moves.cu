// Complete states into a pool with delayed writes, and out of it. A thread block takes one head of one sequence.
#include "delayed/ring.cuh"
#include "device/launch.cuh"
#include "pools/slots.cuh"

namespace mamba3 {
namespace {

// Where word i of this lane's fragment lies in a sequence's ssm.
MAMBA3_DEVICE float2& element_pair(const DelayedMove& m, int tile, int column, int i) {
  const int64_t row = int64_t{blockIdx.x} * m.pool.P + 16 * tile + lane() / 4 + i % 2 * 8;
  return *reinterpret_cast<float2*>(m.ssm + row * m.pool.N + column + lane() % 4 * 2 + i / 2 * 8);
}

template <class F>
constexpr Dtype kKeyDtype = F::kNarrow ? Dtype::Bfloat16 : Dtype::Float32;

// The state's last token becomes the ring's one entry, which decays nothing and has added its own share already.
template <class F>
__global__ void __launch_bounds__(kRingThreads)
    delayed_put_kernel(const __grid_constant__ DelayedMove m, const __grid_constant__ RingLayout layout) {
  const int sequence = blockIdx.x / m.pool.H, head = blockIdx.x % m.pool.H;
  const int64_t slot = slot_of(m.slots, sequence);
  if (slot == kPadding) return;
  const Ring<F> ring(m.pool, layout, slot, head);
  for (int tile = warp(); tile < ring.P / 16; tile += kRingWarps) {
#pragma unroll 4
    for (int column = 0; column < ring.N; column += 16) {
      StateFragment S;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = element_pair(m, tile, column, i);
        S.x[2 * i] = pair.x, S.x[2 * i + 1] = pair.y;
      }
      store_if(true, ring.stored_upper() + ring.fragment(tile, column), S.nearest_upper());
      store_if(m.pool.lossless, ring.stored_lower() + ring.fragment(tile, column), S.lower());
    }
  }
  for (int r = warp(); r < ring.ranks; r += kRingWarps) {
    for (int n = lane(); n < ring.N; n += 32) {
      write_at(ring.stored_key(0, r), kKeyDtype<F>, n, r < ring.R ? read_or(0, m.k, sequence, r, head, n) : 0);
    }
    for (int p = lane(); p < ring.P; p += 32) ring.stored_mimo_v()[r * ring.P + p] = 0;
  }
  for (int p = threadIdx.x; p < ring.P; p += kRingThreads) {
    write_at(ring.stored_value(0), ring.dtype, p, read_or(0, m.v, sequence, head, p));
  }
  if (threadIdx.x < m.pool.Na) ring.stored_angles(0)[threadIdx.x] = read_or(0, m.angle, sequence, head, threadIdx.x);
  if (threadIdx.x == 0) ring.stored_scalars(0) = {}, mark_of(m.pool, slot, head) = {0, 1, 0, 0};
}

template <class F>
__global__ void __launch_bounds__(kRingThreads)
    delayed_take_kernel(const __grid_constant__ DelayedMove m, const __grid_constant__ RingLayout layout) {
  const int sequence = blockIdx.x / m.pool.H, head = blockIdx.x % m.pool.H;
  const int64_t slot = slot_of(m.slots, sequence);
  const Ring<F> ring(m.pool, layout, slot, head);
  const Mark mark = slot == kPadding ? Mark{} : bounded(mark_of(m.pool, slot, head), m.pool);
  const int last = ring.position(mark, mark.count - 1);
  if (slot == kPadding) {
    float2* const ssm = reinterpret_cast<float2*>(m.ssm + int64_t{blockIdx.x} * ring.P * ring.N);
    for (int i = threadIdx.x; i < ring.P * ring.N / 2; i += kRingThreads) ssm[i] = {};
  } else {
    ring.fetch_upper();
    start_copy(shared_at<float>(layout.mimo_v), ring.stored_mimo_v(), ring.ranks * ring.P * 4, threadIdx.x,
               kRingThreads);
    ring.fold(mark, mark.count - 1, false, [&](int tile, int column, const StateFragment& S) {
#pragma unroll
      for (int i = 0; i < 4; ++i) element_pair(m, tile, column, i) = {S.x[2 * i], S.x[2 * i + 1]};
    });
  }
  for (int r = warp(); r < ring.R; r += kRingWarps) {
    for (int n = lane(); n < ring.N; n += 32) {
      write(mark.count ? read_at(ring.stored_key(last, r), kKeyDtype<F>, n) : 0, m.k, sequence, r, head, n);
    }
  }
  for (int p = threadIdx.x; p < ring.P; p += kRingThreads) {
    write(mark.count ? read_at(ring.stored_value(last), ring.dtype, p) : 0, m.v, sequence, head, p);
  }
  const int pair = threadIdx.x;
  if (pair < m.pool.Na) write(mark.count ? ring.stored_angles(last)[pair] : 0, m.angle, sequence, head, pair);
}

template <class F>
cudaError_t launch_move(const DelayedMove& m, cudaStream_t stream) {
  const RingLayout layout(m.pool);
  const int64_t blocks = int64_t{m.sequences} * m.pool.H;
  if (m.into_pool) return launch(delayed_put_kernel<F>, blocks, kRingThreads, 0, stream, m, layout);
  const cudaError_t error = allow_shared<delayed_take_kernel<F>, kMostRingBytes>();
  if (error != cudaSuccess) return error;
  return launch(delayed_take_kernel<F>, blocks, kRingThreads, layout.bytes, stream, m, layout);
}

}  // namespace

cudaError_t move_delayed(const DelayedMove& m, cudaStream_t stream) {
  return (m.pool.dtype == Dtype::Bfloat16 ? launch_move<General<true>> : launch_move<General<false>>)(m, stream);
}

}  // namespace mamba3
