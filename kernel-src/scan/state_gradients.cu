// What the initial state and the final state's gradient add to the backward pass, for one row and head a block.
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "scan/sequences.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kKeyThreads = 128;

// `Width` is the block's threads, at least P and N, and `Ranks` is at least R.
template <int Width, int Ranks>
struct SequenceEnds {
  static constexpr int kStateWarps = Width / 32;
  const Problem& p;
  const StateGradients& g;
  const int sequence, head;

  MAMBA3_DEVICE int64_t slot() const { return int64_t{sequence} * p.H + head; }

  static MAMBA3_DEVICE float sum_block(float x) {
    __shared__ float shares[kStateWarps];
    x = sum_lanes(x);
    __syncthreads();  // frees the last call's shares
    if (lane() == 0) shares[warp()] = x;
    __syncthreads();  // publishes the shares
    return sum_lanes(shares[lane() % kStateWarps], kStateWarps);
  }

  // <dS, J S> and <dS, S> over one pair of columns.
  struct Products {
    float dtheta, level;
  };

  MAMBA3_DEVICE Products multiply(const float* dS, const float* S, int a, int b) const {
    Products sums{};
#pragma unroll 4
    for (int i = 0; i < p.P * p.N; i += p.N) {
      sums.dtheta += angle_gradient(dS[i + a], dS[i + b], S[i + a], S[i + b]);
      sums.level += dS[i + a] * S[i + a] + dS[i + b] * S[i + b];
    }
    return sums;
  }

  MAMBA3_DEVICE void empty() const {
    if (g.dinitial.ssm) copy_state(p, g.dfinal, g.dinitial, sequence, head);
    for (int i = threadIdx.x; g.k_bias && i < p.R * p.N; i += Width) g.k_bias[slot() * p.R * p.N + i] = 0;
    for (int i = threadIdx.x; g.mimo_v && i < p.R * p.P; i += Width) g.mimo_v[slot() * p.R * p.P + i] = 0;
  }

  // Of this thread's pair, at the chunk's last token.
  MAMBA3_DEVICE uint32_t last_phase(int index, const Chunk& chunk) const {
    const auto plane = [&](int i) -> uint32_t {
      return token_phases(p, head, i, first_token(p, chunk) + count(chunk) - 1)[lane()];
    };
    return chunk_bases(p, head, index)[threadIdx.x] + (plane(warp()) << 16) + (p.wide ? plane(1) : 0);
  }

  MAMBA3_DEVICE void at_end(int index) const {
    const Chunk chunk = p.chunks[index];
    const int pair = threadIdx.x;
    float level = 0;
    if (pair < p.pairs) {
      const int a = pair_column(p, pair, 0), b = pair_column(p, pair, 1);
      float at_end = pair < p.Na ? read_or(0, g.dfinal.angle, sequence, head, pair) : 0;
      if (g.dfinal.k.data) {
        const Rotation rotation = rotation_by(pair < p.Na ? to_radians(last_phase(index, chunk)) : 0);
        for (int r = 0; r < p.R; ++r) {
          const float2 key = last_key(p, chunk, head, r, pair);
          const float2 dkey =
              rotation.undo(read(g.dfinal.k, sequence, r, head, a), read(g.dfinal.k, sequence, r, head, b));
          at_end += angle_gradient(dkey.x, dkey.y, key.x, key.y);
          float* dbias = g.k_bias + (slot() * p.R + r) * p.N;
          dbias[a] = dkey.x, dbias[b] = dkey.y;
        }
      }
      const Products products = g.dfinal.ssm ? multiply(head_ssm(p, g.dfinal.ssm, sequence, head),
                                                        head_ssm(p, g.final_ssm, sequence, head), a, b)
                                             : Products{};
      level = products.level;
      g.ends[slot()].dtheta_at_end[pair] = at_end;
      g.ends[slot()].dtheta_inside[pair] = at_end + products.dtheta;
    }
    level = sum_block(level);
    if (threadIdx.x == 0) g.ends[slot()].level_at_end = level;

    const int column = threadIdx.x;
    if (!g.dfinal.v.data || continues(p) || column >= p.P) return;
    char* dv = last_row(g.dv, chunk, head);
    write_at(dv, p.dtype, column, read_at(dv, p.dtype, column) + read(g.dfinal.v, sequence, head, column));
  }

  MAMBA3_DEVICE void at_mamba2_start() const {
    const float *dS = head_ssm(p, g.dinitial.ssm, sequence, head), *S = head_ssm(p, p.in.initial.ssm, sequence, head);
    float level = 0;
    for (int i = warp() * p.N; i < p.P * p.N; i += kStateWarps * p.N) {
      for (int n = 2 * p.first_pair + lane(); n < 2 * (p.first_pair + p.pairs); n += 32) level += dS[i + n] * S[i + n];
    }
    level = sum_block(level);
    if (threadIdx.x == 0) g.ends[slot()].later = 0, g.ends[slot()].level_at_start = level;
  }

  // The sweep entered with S + owed X^T K of the initial state, and has left the gradient of that in dinitial.ssm.
  MAMBA3_DEVICE void at_start(const Chunk& chunk, bool reaches_end) const {
    __shared__ float X[Ranks][Width], K[Ranks][Width], dX[Ranks][Width];
    const State& initial = p.in.initial;
    const int own = threadIdx.x;
    const float owed = owed_weight(p, chunk, head);
    const float v = own < p.P ? read(initial.v, sequence, head, own) : 0;
    for (int r = 0; r < Ranks; ++r) {
      X[r][own] = r < p.R && own < p.P ? v * read_or(1, p.in.mimo_v, head, r, own) : 0;
      K[r][own] = r < p.R && own < p.N ? read(initial.k, sequence, r, head, own) : 0;
    }
    __syncthreads();  // publishes X and K

    const float* dS = head_ssm(p, g.dinitial.ssm, sequence, head);
    const float* S = head_ssm(p, initial.ssm, sequence, head);
    float level = 0;
    if (own < p.pairs) {
      const int a = pair_column(p, own, 0), b = pair_column(p, own, 1);
      Products products = multiply(dS, S, a, b);
      float2 dK[Ranks] = {};
#pragma unroll 4
      for (int i = 0; i < p.P; ++i) {
#pragma unroll
        for (int r = 0; r < Ranks; ++r) dK[r].x += dS[i * p.N + a] * X[r][i], dK[r].y += dS[i * p.N + b] * X[r][i];
      }
#pragma unroll
      for (int r = 0; r < Ranks; ++r) {
        if (r >= p.R) break;
        write(owed * dK[r].x, g.dinitial.k, sequence, r, head, a);
        write(owed * dK[r].y, g.dinitial.k, sequence, r, head, b);
        products.dtheta += owed * angle_gradient(dK[r].x, dK[r].y, K[r][a], K[r][b]);
      }
      level = products.level;
      // The norm makes dY orthogonal to the Y that was read from the rounded state, so only there do its terms cancel.
      for (int i = 0; p.in.norm_weight.data && !p.wide && i < p.P; ++i) {
        float2 entered{S[i * p.N + a], S[i * p.N + b]};
#pragma unroll
        for (int r = 0; r < Ranks; ++r) entered.x += owed * X[r][i] * K[r][a], entered.y += owed * X[r][i] * K[r][b];
        const float2 rounded = Bf16::unpack(Bf16::pack(entered.x, entered.y));
        level += dS[i * p.N + a] * (rounded.x - entered.x) + dS[i * p.N + b] * (rounded.y - entered.y);
      }
      const float from_end = reaches_end ? g.ends[slot()].dtheta_inside[own] : 0;
      if (own < p.Na) write(from_end - products.dtheta, g.dinitial.angle, sequence, head, own);
    }
    for (int i = warp(); i < p.P; i += kStateWarps) {
      float sums[Ranks] = {};
      for (int nth = lane(); nth < 2 * p.pairs; nth += 32) {
        const int n = block_column(p, nth);
#pragma unroll
        for (int r = 0; r < Ranks; ++r) sums[r] += dS[i * p.N + n] * K[r][n];
      }
      sum_and_deal<Ranks, 1>(sums);
      if (lane() % (32 / Ranks) == 0) dX[lane() / (32 / Ranks)][i] = sums[0];
    }
    __syncthreads();  // publishes dX

    float dowed = 0;
    if (own < p.P) {
      float dv = 0;
      for (int r = 0; r < p.R; ++r) {
        dowed += dX[r][own] * X[r][own];
        dv += dX[r][own] * read_or(1, p.in.mimo_v, head, r, own);
        if (g.mimo_v) g.mimo_v[(slot() * p.R + r) * p.P + own] = owed * dX[r][own] * v;
      }
      put(continues(p), owed * dv, g.dinitial.v, sequence, head, own);
    }
    dowed = sum_block(dowed), level = sum_block(level);
    if (own == 0) g.ends[slot()].later = dowed, g.ends[slot()].level_at_start = level + owed * dowed;
  }
};

template <int Width, int Ranks>
__global__ void __launch_bounds__(Width)
    state_gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ StateGradients g) {
  const SequenceEnds<Width, Ranks> ends{p, g, static_cast<int>(blockIdx.x / p.H), static_cast<int>(blockIdx.x % p.H)};
  const Span span = row_span(p, ends.sequence);
  if (span.begin == span.end) return ends.empty();
  if (!p.mamba2) ends.at_end(span.end - 1);
  if (g.dinitial.ssm && p.mamba2) return ends.at_mamba2_start();
  const Chunk first = p.chunks[span.begin];
  if (g.dinitial.ssm) return ends.at_start(first, first.sequence == p.chunks[span.end - 1].sequence);
  if (threadIdx.x == 0) g.ends[ends.slot()].later = g.ends[ends.slot()].level_at_start = 0;
}

// Adds the gradients of a group's final keys, which are also their share of k_bias's, to dk of the last token.
// It follows the last key block.
__global__ void __launch_bounds__(kKeyThreads)
    last_key_kernel(const __grid_constant__ Problem p, const __grid_constant__ StateGradients g) {
  const int sequence = blockIdx.x / p.G, group = blockIdx.x % p.G, heads = p.H / p.G, size = p.R * p.N;
  const Span span = row_span(p, sequence);
  if (span.begin == span.end) return;
  const float* shares = g.k_bias + (int64_t{sequence} * p.H + group * heads) * size;
  for (int i = threadIdx.x; i < size; i += kKeyThreads) {
    char* dk = last_row(g.dk, p.chunks[span.end - 1], group, i / p.N);
    float sum = read_at(dk, p.dtype, i % p.N);
    for (int64_t head = 0; head < heads; ++head) sum += shares[head * size + i];
    write_at(dk, p.dtype, i % p.N, sum);
  }
}

}  // namespace

cudaError_t state_gradients(const Problem& p, const StateGradients& g, cudaStream_t stream) {
  const bool usual = p.P <= 128 && p.N <= 128 && p.R <= 4;
  const cudaError_t error = launch(usual ? state_gradients_kernel<128, 4> : state_gradients_kernel<kMaxWidth, 8>,
                                   int64_t{p.sequences} * p.H, usual ? 128 : kMaxWidth, 0, stream, p, g);
  if (error != cudaSuccess || !g.dfinal.k.data || 2 * (p.first_pair + p.pairs) < p.N) return error;
  return launch(last_key_kernel, int64_t{p.sequences} * p.G, kKeyThreads, 0, stream, p, g);
}

}  // namespace mamba3
