// Reading the weights is the whole cost, so the kernel asks for them before it waits for the kernel that makes x.
//
// A thread block takes up to kMostTiles tiles of 16 rows of the weight. Its warps take turns along the width, 64
// columns at a time, and each streams its 16 x 64 pieces through a ring of its own. A piece is the A operand of the
// tensor cores, and 8 or 16 rows of x are B. x is staged in shared memory, in panels as wide as fit. The warps' sums
// are added at the end, in a fixed order.
//
// The norm's factor 1 / rms(total) is applied to those sums, so no product waits for it. That needs bfloat16's range.
#include <algorithm>

#include "device/copy_groups.cuh"
#include "device/dependent_launch.cuh"
#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/pack.cuh"
#include "device/warp.cuh"
#include "matvec.h"

namespace mamba3 {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMostTiles = 5;  // whose sums stay in registers
constexpr int kPieceWidth = 64, kPieceBytes = 16 * kPieceWidth * 2;
constexpr int kStages = 4, kRingBytes = kStages * kPieceBytes;  // of one warp
constexpr int kPanelElements = 16384;                           // with the rings, that is within 99 KB
constexpr int kPanelPadding = 16;                               // bytes a row, so that 8 rows take all banks

// Shared memory: the rings, which later hold the warps' sums; each half warp's sum of squares; the panel.
constexpr int kSquaresAt = kWarps * kRingBytes, kPanelAt = kSquaresAt + kThreads / 16 * sizeof(float);
constexpr int kMostShared = kPanelAt + 2 * kPanelElements + Matvec::kMostRows * kPanelPadding;

struct Plan {
  int blocks;
  int tiles;        // of a block
  int row_shift;    // 2^this threads stage a row of x
  int panel_width;  // a multiple of the warps' pieces side by side
  int total_share;  // the columns of `total` that a block writes

  constexpr int panel_pitch() const { return 2 * panel_width + kPanelPadding; }
};

// A tile's rows are two halves of 8: 16 outputs, or the two factors of 8 gated ones.
constexpr int tile_outputs(const Matvec& m) { return m.gated ? 8 : 16; }

MAMBA3_DEVICE int first_output(const Matvec& m, const Plan& plan) { return blockIdx.x * plan.tiles * tile_outputs(m); }

// One warp's pieces: all tiles of its first 64 columns, then all of its next. A row of a piece is 8 chunks of 16 bytes,
// and chunk c of row r is stored at c ^ r % 8, which spares ldmatrix any bank conflict.
class WeightRing {
 public:
  MAMBA3_DEVICE WeightRing(const Matvec& m, const Plan& plan)
      : m_(m), tiles_(plan.tiles), output_(first_output(m, plan) + lane() / 8) {}

  MAMBA3_DEVICE void fill() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) request();
  }

  // Calls use(k, operand) for the four 16 x 16 operands of the next piece, and requests another in its place.
  template <class Use>
  MAMBA3_DEVICE void take(Use use) {
    await_groups<kStages - 1>();
    __syncwarp();  // publishes the piece
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      uint32_t rW[4];
      load_matrices<false>(rW, chunk(lane() % 16, 2 * k + lane() / 16));
      use(k, rW);
    }
    __syncwarp();  // ends its reads
    request();
  }

 private:
  MAMBA3_DEVICE uint32_t chunk(int row, int c) const {
    return ring_ + stage_ * kPieceBytes + 128 * row + 16 * (c ^ row % 8);
  }

  MAMBA3_DEVICE void request() {
    const int column = column_ + 8 * (lane() % 8), output = output_ + tile_ * tile_outputs(m_);
    if (column_ < m_.width) {
      const int64_t stride = m_.weight.stride[0], half = (m_.gated ? m_.outputs : 8) * stride;
      const uint16_t* const source = static_cast<const uint16_t*>(m_.weight.data) + output * stride + column;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool valid = column < m_.width && output + 4 * (m_.gated ? i % 2 : i) < m_.outputs;
        copy_in_group(chunk(4 * i + lane() / 8, lane() % 8), source + i / 2 * half + i % 2 * 4 * stride, valid,
                      policy_);
      }
    }
    commit_group();
    stage_ = (stage_ + 1) % kStages;
    if (++tile_ == tiles_) tile_ = 0, column_ += kWarps * kPieceWidth;
  }

  const Matvec& m_;
  const int tiles_, output_;
  const uint32_t ring_ = shared_address(dynamic_shared()) + warp() * kRingBytes;
  const uint64_t policy_ = evict_first_policy();
  uint32_t stage_ = 0;
  int tile_ = 0, column_ = warp() * kPieceWidth;  // of the next request
};

// One thread's share of a panel: chunks of 8 columns of one row of x, with zeros up to the end of the last piece.
template <Dtype D, int Groups>
class Panel {
 public:
  MAMBA3_DEVICE Panel(const Matvec& m, const Plan& plan) : m_(m), plan_(plan) {}

  // Requests the panel that starts at the column `first`.
  MAMBA3_DEVICE void load(int first) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      rX_[i].load_once(exists(first, i), elements<D>(m_.x, offset(m_.x, row_) + first + column(i)));
  }

  MAMBA3_DEVICE void store(int first) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (is_staged(first, i)) *shared(i) = rX_[i].word;
    }
  }

  // Stages total * norm_weight in x's place, and writes the block's share of total. Returns the sum of total^2.
  MAMBA3_DEVICE float stage_normed(int first) const {
    using Wide = Pack<Dtype::Float32, 4>;
    constexpr int kInFlight = 4;  // chunks, as many as the registers allow
    const auto* const x = elements<D>(m_.x, offset(m_.x, row_));
    const auto* const residual = elements<Dtype::Float32>(m_.residual, offset(m_.residual, row_));
    auto* const total = elements<Dtype::Float32>(m_.total, offset(m_.total, row_));
    float squares = 0;
#pragma unroll 1
    for (int start = 0; start < kChunks && is_staged(first, start); start += kInFlight) {
      Pack<D, 8> own[kInFlight], weights[kInFlight];
      Wide earlier[kInFlight][2];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + column(start + i);
        const bool wanted = exists(first, start + i);
        own[i].load_once(wanted, x + at), weights[i].load(wanted, elements<D>(m_.norm_weight, at));
#pragma unroll
        for (int h = 0; h < 2; ++h) earlier[i][h].load(wanted && m_.residual.data, residual + at + 4 * h);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (!is_staged(first, start + i)) break;
        float u[8], r[8], w[8];
        own[i].get(u), earlier[i][0].get(r), earlier[i][1].get(r + 4), weights[i].get(w);
#pragma unroll
        for (int e = 0; e < 8; ++e) u[e] += r[e], squares = fmaf(u[e], u[e], squares), w[e] *= u[e];
        const int at = first + column(start + i);
        const bool writes = at < m_.width && at - blockIdx.x * plan_.total_share < unsigned(plan_.total_share);
        Wide::store(writes, total + at, u), Wide::store(writes, total + at + 4, u + 4);
        *shared(start + i) = {Bf16::pack(w[0], w[1]), Bf16::pack(w[2], w[3]), Bf16::pack(w[4], w[5]),
                              Bf16::pack(w[6], w[7])};
      }
    }
    return squares;
  }

 private:
  static constexpr int kChunks = kPanelElements / kThreads / 8;

  MAMBA3_DEVICE int column(int i) const { return column_ + (8 * i << shift_); }  // within the panel
  MAMBA3_DEVICE bool exists(int first, int i) const { return row_ < m_.rows && first + column(i) < m_.width; }

  MAMBA3_DEVICE bool is_staged(int first, int i) const {
    return row_ < m_.rows && first + column(i) < pieces(m_.width, kPieceWidth) * kPieceWidth;
  }

  MAMBA3_DEVICE uint4* shared(int i) const {
    return reinterpret_cast<uint4*>(dynamic_shared() + kPanelAt + row_ * plan_.panel_pitch() + 2 * column(i));
  }

  const Matvec& m_;
  const Plan& plan_;
  const int shift_ = Groups == 2 ? 4 : plan_.row_shift;  // a constant saves the registers of the addresses
  const int row_ = threadIdx.x >> shift_, column_ = 8 * (threadIdx.x - (row_ << shift_));
  Pack<D, 8> rX_[kChunks];
};

MAMBA3_DEVICE float* shared_squares() { return reinterpret_cast<float*>(dynamic_shared() + kSquaresAt); }

// (tile, group of 8 rows of x, lane). Lane 4g + c has row g of both halves of the tile, for rows 2c and 2c + 1 of x.
MAMBA3_DEVICE float4* shared_sums(int warp) { return reinterpret_cast<float4*>(dynamic_shared() + warp * kRingBytes); }

MAMBA3_DEVICE float inverse_rms(const Matvec& m, const Plan& plan, int row) {
  const int parts = 1 << (plan.row_shift - 4);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kThreads / 16; ++i) squares += i < parts ? shared_squares()[row * parts + i] : 0;
  return fast_rsqrt(fmaf(squares, fast_reciprocal(m.width), m.eps));
}

// Adds the warps' sums, and applies the norm's factor and the gate.
template <Dtype D, int Groups, bool Normed>
MAMBA3_DEVICE void write_outputs(const Matvec& m, const Plan& plan) {
#pragma unroll 1
  for (int part = warp(); part < plan.tiles * Groups; part += kWarps) {
    const int output = first_output(m, plan) + part / Groups * tile_outputs(m) + lane() / 4;
    const int first_row = 8 * (part % Groups) + 2 * (lane() % 4);
    float4 sum{};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float4 share = shared_sums(w)[32 * part + lane()];
      sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
    }
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int row = first_row + e;
      if (row >= m.rows) break;
      const float factor = Normed ? inverse_rms(m, plan, row) : 1;
      const float upper = factor * (e ? sum.y : sum.x), lower = factor * (e ? sum.w : sum.z);
      Element<D>* const y = elements<D>(m.y, offset(m.y, row) + output);
      if (output < m.outputs) y[0].set(m.gated ? upper * silu(lower) : upper);
      if (!m.gated && output + 8 < m.outputs) y[8].set(lower);
    }
  }
}

// x has up to 8 * Groups rows. An SM has the registers for two blocks, and at Groups = 1 for a block of the step too.
template <Dtype D, int Groups, bool Normed>
__global__ void __maxnreg__(Groups == 2 ? 128
                            : Normed    ? 112
                                        : 96)
    matvec_kernel(const __grid_constant__ Matvec m, const __grid_constant__ Plan plan) {
  using Type = std::conditional_t<D == Dtype::Bfloat16, Bf16, F16>;
  start_dependents();
  if (Normed && threadIdx.x == 0) prefetch_range_to_l2(m.norm_weight.data, 2 * m.width);
  WeightRing ring(m, plan);
  Panel<D, Groups> panel(m, plan);
  ring.fill();
  await_primary();
  // Many rows make many panels, and each is requested while the one before is in use.
  constexpr bool kLoadsAhead = Groups == 2;
  if (kLoadsAhead) panel.load(0);

  float rY[kMostTiles][Groups][4] = {}, squares = 0;
#pragma unroll 1
  for (int first = 0; first < m.width; first += plan.panel_width) {
    if (first) __syncthreads();  // ends the reads of the last panel
    if constexpr (Normed) {
      squares += panel.stage_normed(first);
    } else {
      if (!kLoadsAhead) panel.load(first);
      panel.store(first);
      if (kLoadsAhead && first + plan.panel_width < m.width) panel.load(first + plan.panel_width);
    }
    __syncthreads();  // publishes the panel
#pragma unroll 1
    for (int column = warp() * kPieceWidth; column < min(plan.panel_width, m.width - first);
         column += kWarps * kPieceWidth) {
      uint32_t rX[Groups][8];  // the rows past x's repeat its last
#pragma unroll
      for (int g = 0; g < Groups; ++g) {
        const uint32_t row = shared_address(dynamic_shared()) + kPanelAt +
                             min(8 * g + lane() % 8, m.rows - 1) * plan.panel_pitch() + 2 * column + 16 * (lane() / 8);
        load_matrices<false>(rX[g], row), load_matrices<false>(rX[g] + 4, row + 64);
      }
#pragma unroll
      for (int tile = 0; tile < kMostTiles; ++tile) {
        if (tile == plan.tiles) break;
        ring.take([&](int k, const uint32_t* rW) {
#pragma unroll
          for (int g = 0; g < Groups; ++g) warp_mma<Type>(rY[tile][g], rW, rX[g] + 2 * k);  // Y^T += W X^T
        });
      }
    }
  }

  await_groups<0>();  // only empty ones are left
#pragma unroll
  for (int part = 0; part < kMostTiles * Groups; ++part) {
    const float* const sums = rY[part / Groups][part % Groups];
    if (part < plan.tiles * Groups) shared_sums(warp())[32 * part + lane()] = {sums[0], sums[1], sums[2], sums[3]};
  }
  if constexpr (Normed) {
    squares = sum_lanes(squares, 16);
    if (lane() % 16 == 0) shared_squares()[threadIdx.x / 16] = squares;
  }
  __syncthreads();  // publishes the warps' sums
  write_outputs<D, Groups, Normed>(m, plan);
}

// The fewest waves of blocks that take all tiles, and the widest panel.
Plan plan_of(const Matvec& m, int processors) {
  constexpr int kTurn = kWarps * kPieceWidth;
  const int tiles = pieces(m.outputs, tile_outputs(m)), waves = pieces(tiles, kMostTiles * processors);
  Plan plan{};
  plan.tiles = pieces(tiles, waves * processors), plan.blocks = pieces(tiles, plan.tiles);
  while (m.rows << (plan.row_shift + 1) <= kThreads) ++plan.row_shift;
  plan.panel_width = std::min(pieces(m.width, kTurn) * kTurn, kPanelElements / kThreads << plan.row_shift);
  plan.total_share = 8 * pieces(m.width / 8, plan.blocks);
  return plan;
}

template <Dtype D, int Groups, bool Normed>
cudaError_t launch_matvec(const Matvec& m, const Plan& plan, cudaStream_t stream) {
  constexpr auto kKernel = matvec_kernel<D, Groups, Normed>;
  cudaError_t error = allow_shared<kKernel, kMostShared>();
  if (error == cudaSuccess) error = leave_shared_for_dependents<kKernel>();
  if (error != cudaSuccess) return error;
  const int bytes = kPanelAt + m.rows * plan.panel_pitch();
  return m.overlaps ? launch_dependent<kKernel>(plan.blocks, kThreads, bytes, stream, m, plan)
                    : launch(kKernel, plan.blocks, kThreads, bytes, stream, m, plan);
}

template <Dtype D>
cudaError_t launch_plain(const Matvec& m, const Plan& plan, cudaStream_t stream) {
  return (m.rows <= 8 ? launch_matvec<D, 1, false> : launch_matvec<D, 2, false>)(m, plan, stream);
}

}  // namespace

cudaError_t matvec(const Matvec& m, int processors, cudaStream_t stream) {
  const auto launch_form = m.norm_weight.data            ? launch_matvec<Dtype::Bfloat16, 1, true>
                           : m.x.dtype == Dtype::Float16 ? launch_plain<Dtype::Float16>
                                                         : launch_plain<Dtype::Bfloat16>;
  return launch_form(m, plan_of(m, processors), stream);
}

}  // namespace mamba3
