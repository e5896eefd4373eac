// The new tokens' y, with the ring as one short chunk: Y^T = decay S Q^T + X^T (weights * K Q^T).
//
// A product gives 16 rows and 8 columns. Lane 4g + c has the columns 2c and 2c + 1 of the rows g and g + 8.
#pragma once

#include "delayed/tokens.cuh"

namespace mamba3 {

template <class F>
struct Outputs {
  using Left = typename Ring<F>::Left;
  using Right = typename Ring<F>::Right;

  const Tokens<F>& tokens;
  const int count;  // of the entries before the tokens
  const Ring<F>& ring = tokens.ring;
  const DelayedStep& s = tokens.s;
  const StepLayout& layout = tokens.layout;
  const int P = ring.P, N = ring.N, g = ring.g, c = ring.c, shift = ring.rank_shift;
  const int columns = tokens.columns, rows = (count << shift) + columns;

  // weights * K Q^T, to shared memory. The warps take its tiles in turn.
  MAMBA3_DEVICE void find_scores() const {
#pragma unroll 1
    for (int left = 0; left < columns; left += 8) {
#pragma unroll 1
      for (int first = 16 * ((warp() + left / 4) % kRingWarps); first < rows; first += 16 * kRingWarps) {
        float sums[4];
        times_queries(sums, left, [&](int n) { return keys(first, n); });
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = first + g + i / 2 * 8, column = left + 2 * c + i % 2, t = column >> shift,
                    entry = row >> shift;
          if (column < columns) scores(column)[row] = entry <= count + t ? sums[i] * tokens.weights(t)[entry] : 0;
        }
      }
    }
  }

  // With a norm, a first pass finds each column's sum of squares.
  MAMBA3_DEVICE void write() const {
#pragma unroll 1
    for (int pass = s.norm_weight.data ? 0 : 1; pass < 2; ++pass) {
#pragma unroll 1
      for (int left = 0; left < columns; left += 8) {
        float squares[2] = {};
#pragma unroll 1
        for (int tile = warp(); tile < P / 16; tile += kRingWarps) {
          float Y[4];
          find_ranks(Y, tile, left);
          if (pass == 1) finish(Y, tile, left);
#pragma unroll
          for (int i = 0; i < 4; ++i) squares[i % 2] = fmaf(Y[i], Y[i], squares[i % 2]);
        }
        if (pass == 1) continue;
        sum_and_deal<2, 4>(squares);
        if (lane() % 16 < 4) shares(left + 2 * c + lane() / 16)[warp()] = squares[0];
      }
      if (pass == 0) __syncthreads();  // publishes the warps' sums of squares
    }
  }

 private:
  MAMBA3_DEVICE float* scores(int column) const {
    return shared_at<float>(layout.scores) + column * layout.score_stride;
  }
  MAMBA3_DEVICE float* shares(int column) const { return shared_at<float>(layout.squares) + column * kRingWarps; }
  MAMBA3_DEVICE int existing(int column) const { return min(column, columns - 1); }

  // sums = A Q^T for 8 columns from `left`, where operand(n) is A's 16 columns from n.
  template <class Operand>
  MAMBA3_DEVICE void times_queries(float (&sums)[4], int left, Operand operand) const {
    const auto* const query = tokens.query(existing(left + g)) + 2 * c;
    float chains[2][4] = {};  // two, so that a product need not wait for the last
    const auto add = [&](float* chain, int n) {
      Right Q;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (F::kNarrow) {
          Q.term[0][i] = *reinterpret_cast<const uint32_t*>(query + n + 8 * i);
        } else {
          Q.set(i, *reinterpret_cast<const float2*>(query + n + 8 * i));
        }
      }
      multiply_terms(chain, operand(n), Q);
    };
    constexpr int kUnrolled = F::kN ? F::kN / 32 : 1;
#pragma unroll kUnrolled
    for (int n = 0; n < N; n += 32) {
      add(chains[0], n);
      if (n + 16 < N) add(chains[1], n + 16);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = chains[0][i] + chains[1][i];
  }

  MAMBA3_DEVICE Left keys(int first, int n) const {
    Left K;
    if constexpr (F::kNarrow) {
      load_matrices<false>(K.term[0],
                           shared_address(ring.key(min(first + lane() % 16, rows - 1)) + n + lane() / 16 * 8));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        K.set(i,
              *reinterpret_cast<const float2*>(ring.key(min(first + g + i % 2 * 8, rows - 1)) + n + i / 2 * 8 + 2 * c));
      }
    }
    return K;
  }

  // A narrow pool reads the upper plane alone, as the scan rounds the state that enters a product.
  MAMBA3_DEVICE Left state(int tile, int n) const {
    const uint4 upper = ring.upper()[ring.fragment(tile, n)];
    if constexpr (F::kNarrow) {
      return {{{upper.x, upper.y, upper.z, upper.w}}};
    } else {
      const StateFragment whole(upper, load_if(s.pool.lossless, ring.stored_lower() + ring.fragment(tile, n)));
      Left S;
#pragma unroll
      for (int i = 0; i < 4; ++i) S.set(i, {whole.x[2 * i], whole.x[2 * i + 1]});
      return S;
    }
  }

  // Y^T, with the skip connection.
  MAMBA3_DEVICE void find_ranks(float (&Y)[4], int tile, int left) const {
    times_queries(Y, left, [&](int n) { return state(tile, n); });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int p = 16 * tile + g + i / 2 * 8, column = existing(left + 2 * c + i % 2), t = column >> shift;
      const float x = ring.value(count + t, p) * ring.mimo_v()[(column & (ring.ranks - 1)) * P + p];
      Y[i] = fmaf(Y[i], tokens.weights(t)[kStateLane], shared_at<float>(layout.skip)[p] * x);
    }
    const float* const own_scores = scores(existing(left + g)) + 2 * c;
#pragma unroll 1
    for (int first = 0; first < rows; first += 16) {
      Right A;
#pragma unroll
      for (int i = 0; i < 2; ++i) A.set(i, *reinterpret_cast<const float2*>(own_scores + first + 8 * i));
      multiply_terms(Y, ring.template inputs<Ring<F>::kTerms>(tile, first, rows, [](int) { return 1.0f; }), A);
    }
  }

  // The norm, the gate and the sum over ranks.
  MAMBA3_DEVICE void finish(const float (&Y)[4], int tile, int left) const {
    float y[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int p = 16 * tile + g + i / 2 * 8, column = existing(left + 2 * c + i % 2), r = column & (ring.ranks - 1);
      y[i] = Y[i] * shared_at<float>(layout.mimo_o)[r * P + p];
      if (s.norm_weight.data) {
        const float* const share = shares(column);
        const float mean = (share[0] + share[1] + share[2] + share[3]) * fast_reciprocal(P);
        y[i] *= fast_rsqrt(mean + s.norm_eps) * shared_at<float>(layout.norm_weight)[p];
      }
      if (s.z.data) {
        y[i] *=
            silu(read_at(tokens.gates(column >> shift), ring.dtype, p) * shared_at<float>(layout.mimo_z)[r * P + p]);
      }
      if (r >= ring.R) y[i] = 0;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (shift > 0 && i % 2 == 1) continue;
      if (shift > 0) y[i] += y[i | 1];
      if (shift > 1) y[i] += __shfl_xor_sync(kAllLanes, y[i], 1);
      if (shift > 2) y[i] += __shfl_xor_sync(kAllLanes, y[i], 2);
      const int p = 16 * tile + g + i / 2 * 8, column = left + 2 * c + i % 2;
      if (column < columns && (column & (ring.ranks - 1)) == 0) {
        mamba3::write(y[i], s.y, tokens.span.batch, tokens.span.first + (column >> shift), tokens.head, p);
      }
    }
  }
};

}  // namespace mamba3
