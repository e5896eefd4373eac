// The output norm, with the gate and the sum over ranks that follow it. It needs all of a head's columns at once,
// which the sweeps spread over warps and thread blocks, so it runs apart from them on each rank's Y.
#include "device/launch.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/block_floats.cuh"
#include "scan/config.cuh"
#include "scan/rotary.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kNormThreads = 128;
constexpr int kWidth = 4;  // columns a thread

struct Four {
  float x[kWidth];
};

struct BlockFloat {};

template <class Type>
using Bits = std::conditional_t<std::is_same_v<Type, F32>, uint4, uint2>;

template <class Type>
MAMBA3_DEVICE Four unpack_four(Bits<Type> bits) {
  Four four;
  if constexpr (std::is_same_v<Type, F32>) {
    from_bits(bits, four.x);
  } else if constexpr (std::is_same_v<Type, BlockFloat>) {
    decode_block(bits, four.x);
  } else {
    const float2 low = Type::unpack(bits.x), high = Type::unpack(bits.y);
    four = {low.x, low.y, high.x, high.y};
  }
  return four;
}

template <class Type>
MAMBA3_DEVICE Bits<Type> pack_four(const Four& four) {
  if constexpr (std::is_same_v<Type, F32>) {
    return to_bits(four.x);
  } else {
    return {Type::pack(four.x[0], four.x[1]), Type::pack(four.x[2], four.x[3])};
  }
}

// A thread block takes one head and one part of the tokens; a thread group of adjacent lanes takes one token at a time.
template <class Io, int R, int Units>
struct ThreadGroup {
  static constexpr int kLanes = Units * kUnitWidth / kWidth;
  static constexpr bool kWide = std::is_same_v<Io, F32>;
  const Problem& p;
  int head, part, column;
  float per_column;
  float ungated;                // 1 without z, which then reads as zero
  Four weighted[R], half_z[R];  // norm_weight * mimo_o, and mimo_z / 2: silu(2x) = x + x tanh(x)

  MAMBA3_DEVICE explicit ThreadGroup(const Problem& p) : p(p), head(blockIdx.x % p.H), part(blockIdx.x / p.H) {
    column = threadIdx.x % kLanes * kWidth;
    per_column = 1.0f / p.P, ungated = !p.in.z.data;
#pragma unroll
    for (int r = 0; r < R; ++r) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const bool exists = column < p.P && r < p.R;
        const int at = column + i;
        weighted[r].x[i] = exists ? read(p.in.norm_weight, head, at) * read_or(1, p.in.mimo_o, head, r, at) : 0;
        half_z[r].x[i] = exists ? 0.5f * read_or(1, p.in.mimo_z, head, r, at) : 0;
      }
    }
  }

  // One token's inputs. What does not exist is zero.
  struct Token {
    int batch, position;
    bool exists;
    Bits<Io> Y[R], z, dy;
    float in;  // with dy: the weight with which the token reads the carried state
  };

  // Calls body(token), with the next token's loads in flight. All threads go round together, for the shuffles' sake.
  template <class Body>
  MAMBA3_DEVICE void for_tokens(int parts, const Rows& Y, const Rows* dy, Body body) const {
    const int thread_groups = kNormThreads / kLanes, step = parts * thread_groups,
              first = part * thread_groups + threadIdx.x / kLanes;
    const int batch_step = step / p.S, position_step = step % p.S;
    const int end = p.cu_seqlens.data ? p.offsets[p.sequences] : p.S;  // of a row, before its padding
    const auto load = [&](int batch, int position) {
      Token token{batch, position, batch < p.B && position < end && column < p.P};
#pragma unroll
      for (int r = 0; r < R; ++r) token.Y[r] = load_if(exists(token, r), at(Y, token, r));
      token.z = load_if(token.exists && p.in.z.data, at(p.in.z, token));
      if (!dy) return token;
      token.dy = load_if(token.exists, at(*dy, token));
      token.in =
          load_if(batch < p.B && position < end, &p.weights[int64_t{head} * p.tokens + batch * p.S + position].in);
      return token;
    };
    Token next = load(first / p.S, first % p.S);
    for (int base = part * thread_groups; base < p.tokens; base += step) {
      const Token token = next;
      const int position = token.position + position_step, wraps = position >= p.S;
      next = load(token.batch + batch_step + wraps, position - wraps * p.S);
      body(token);
    }
  }

  MAMBA3_DEVICE Bits<Io>* at(const Rows& t, const Token& token, int r = 0) const {
    return reinterpret_cast<Bits<Io>*>(row(t, token.batch, token.position, head) + (kWide ? 4 : 2) * column +
                                       t.rank * r);
  }

  // All ranks of a token's Y, summed over the key blocks.
  template <class Format>
  MAMBA3_DEVICE void read_ranks(Four (&Y)[R], const Rows& ranks, const Token& token) const {
#pragma unroll
    for (int r = 0; r < R; ++r) Y[r] = unpack_four<Format>(token.Y[r]);
    if (!MAMBA3_SELDOM(!kWide && p.key_blocks > 1)) return;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const Four second =
          unpack_four<Format>(load_if(exists(token, r), at(ranks, token, r) + p.B * ranks.batch / sizeof(Bits<Io>)));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) Y[r].x[i] += second.x[i];
    }
  }

  MAMBA3_DEVICE bool exists(const Token& token, int r) const { return token.exists && (2 * r <= R || r < p.R); }

  MAMBA3_DEVICE float mean(const Four& a, const Four& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum += a.x[i] * b.x[i];
    sum = sum_lanes(sum, kLanes);
    if constexpr (kLanes > 32) {
      __shared__ float halves[kNormThreads / 32];
      __syncthreads();  // frees the last call's halves
      if (lane() == 0) halves[warp()] = sum;
      __syncthreads();  // publishes the halves
      sum += halves[warp() ^ 1];
    }
    return sum * per_column;
  }

  // Scales Y to a unit mean square, and returns the factor. Rows that do not exist stay zero whatever norm_eps is.
  MAMBA3_DEVICE float normalize(Four& Y, const Token& token, int r) const {
    const float square = mean(Y, Y), root = fast_rsqrt(square + p.norm_eps);
    const float factor = exists(token, r) ? root : 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) Y.x[i] *= factor;
    return factor;
  }

  // dY in bfloat16, rounded so that its product with the normalized Y stays as it is. That product is near zero, and
  // an error in it meets all of a Y that may be far larger than what the gradients of adt and q are made of. So the
  // error is taken out of dY's small elements, whose own rounding is finer. The sweeps round in * dY once more for the
  // carried state, which supplies about a share `in` of Y.
  MAMBA3_DEVICE uint2 round_gradient(Four dY, const Four& Y, float in) const {
    constexpr float kSmall = 1.0f / 16;  // of the mean square
    constexpr float kDamping = 0.25f;    // for rows in which few elements are small
    const Four once = unpack_four<Bf16>(pack_four<Bf16>(dY));
    Four scaled, error, small;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) scaled.x[i] = in * once.x[i];
    const Four twice = unpack_four<Bf16>(pack_four<Bf16>(scaled));
    const float limit = kSmall * mean(dY, dY);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const bool is_small = dY.x[i] * dY.x[i] < limit;
      small.x[i] = is_small ? Y.x[i] : 0;
      error.x[i] = is_small ? 0 : (once.x[i] - dY.x[i]) + (twice.x[i] - scaled.x[i]);
    }
    const float step = mean(error, Y) * fast_reciprocal(mean(small, small) + kDamping * per_column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) dY.x[i] -= step * small.x[i];
    return pack_four<Bf16>(dY);
  }
};

template <class Io, int R, int Units>
__global__ void __launch_bounds__(kNormThreads)
    norm_kernel(const __grid_constant__ Problem p, const __grid_constant__ Rows ranks, const __grid_constant__ Rows y,
                int parts) {
  const ThreadGroup<Io, R, Units> lanes(p);
  lanes.for_tokens(parts, ranks, nullptr, [&](const auto& token) {
    const Four z = unpack_four<Io>(token.z);
    Four sum{}, Ys[R];
    lanes.template read_ranks<std::conditional_t<std::is_same_v<Io, F16>, BlockFloat, Io>>(Ys, ranks, token);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Four& Y = Ys[r];
      lanes.normalize(Y, token, r);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float half = z.x[i] * lanes.half_z[r].x[i],
                    gate = fmaf(half, gate_tanh<std::is_same_v<Io, F32>>(half), half + lanes.ungated);
        sum.x[i] += Y.x[i] * lanes.weighted[r].x[i] * gate;
      }
    }
    store_if(token.exists, lanes.at(y, token), pack_four<Io>(sum));
  });
}

template <class Io, int R, int Units>
__global__ void __launch_bounds__(kNormThreads)
    norm_gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ NormGradients g) {
  const ThreadGroup<Io, R, Units> lanes(p);
  constexpr bool kWide = std::is_same_v<Io, F32>;
  Four dweighted[R] = {}, dmimo_z[R] = {};
  lanes.for_tokens(g.parts, g.Y, &g.dy, [&](const auto& token) {
    const Four z = unpack_four<Io>(token.z), dy = unpack_four<Io>(token.dy);
    Four dz{}, Ys[R];
    lanes.template read_ranks<std::conditional_t<kWide, F32, BlockFloat>>(Ys, g.Y, token);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Four &Y = Ys[r], dY;
      const float factor = lanes.normalize(Y, token, r);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float half = z.x[i] * lanes.half_z[r].x[i], tanh = gate_tanh<kWide>(half);
        const float dweighed = dy.x[i] * fmaf(half, tanh, half + lanes.ungated);
        const float product = dy.x[i] * lanes.weighted[r].x[i] * Y.x[i], opened = fmaf(product, tanh, product);
        const float dhalf = fmaf(opened, fmaf(-half, tanh, half), opened);
        dY.x[i] = dweighed * lanes.weighted[r].x[i];
        dweighted[r].x[i] += dweighed * Y.x[i];
        dmimo_z[r].x[i] += dhalf * z.x[i];
        dz.x[i] += dhalf * lanes.half_z[r].x[i];
      }
      const float along = lanes.mean(dY, Y);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) dY.x[i] = factor * (dY.x[i] - along * Y.x[i]);
      if constexpr (kWide) {
        store_if(lanes.exists(token, r), lanes.at(g.Y, token, r), pack_four<F32>(dY));
      } else {
        store_if(lanes.exists(token, r), lanes.at(g.Y, token, r), lanes.round_gradient(dY, Y, token.in));
      }
    }
    store_if(token.exists && g.dz.data, lanes.at(g.dz, token), pack_four<Io>(dz));
  });

  __shared__ Four shares[2][R][kNormThreads];
#pragma unroll
  for (int r = 0; r < R; ++r) shares[0][r][threadIdx.x] = dweighted[r], shares[1][r][threadIdx.x] = dmimo_z[r];
  __syncthreads();  // publishes the threads' shares
  const int64_t slot = int64_t{lanes.part} * p.H + lanes.head;
  for (int column = threadIdx.x; column < p.P; column += kNormThreads) {
    float dnorm_weight = 0;
    for (int r = 0; r < p.R; ++r) {
      float sums[2] = {};
      for (int thread = column / kWidth; thread < kNormThreads; thread += lanes.kLanes) {
        for (int i = 0; i < 2; ++i) sums[i] += shares[i][r][thread].x[column % kWidth];
      }
      dnorm_weight += sums[0] * read_or(1, p.in.mimo_o, lanes.head, r, column);
      if (g.mimo_o) g.mimo_o[(slot * p.R + r) * p.P + column] = sums[0] * read(p.in.norm_weight, lanes.head, column);
      if (g.mimo_z) g.mimo_z[(slot * p.R + r) * p.P + column] = 0.5f * sums[1];
    }
    g.norm_weight[slot * p.P + column] = dnorm_weight;
  }
}

}  // namespace

cudaError_t normalize(const Problem& p, const Rows& Y, const Rows& y, int parts, cudaStream_t stream) {
  return with_types(p, [&](auto io, auto r) {
    using Io = decltype(io);
    constexpr int R = decltype(r)::value;
    return launch(p.head_units == 1   ? norm_kernel<Io, R, 1>
                  : p.head_units == 2 ? norm_kernel<Io, R, 2>
                                      : norm_kernel<Io, R, 4>,
                  int64_t{parts} * p.H, kNormThreads, 0, stream, p, Y, y, parts);
  });
}

cudaError_t normalize_backward(const Problem& p, const NormGradients& g, cudaStream_t stream) {
  return with_types(p, [&](auto io, auto r) {
    using Io = decltype(io);
    constexpr int R = decltype(r)::value;
    return launch(p.head_units == 1   ? norm_gradients_kernel<Io, R, 1>
                  : p.head_units == 2 ? norm_gradients_kernel<Io, R, 2>
                                      : norm_gradients_kernel<Io, R, 4>,
                  int64_t{g.parts} * p.H, kNormThreads, 0, stream, p, g);
  });
}

}  // namespace mamba3
