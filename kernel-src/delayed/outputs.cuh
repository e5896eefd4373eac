// The new tokens' y, with the ring as one short chunk: Y^T = decay S Q^T + sum over r of mimo_v[r] * V^T A[r], where
// the scores A[r] = weights * K[r] Q^T are those of the keys' rank r.
//
// A product gives 16 rows and 8 columns. Lane 4g + c has the columns 2c and 2c + 1 of the rows g and g + 8.
#pragma once

#include "delayed/tokens.cuh"

namespace mamba3 {

template <class F>
struct Outputs {
  using Key = typename Ring<F>::Key;
  using Left = typename Ring<F>::Left;
  using Right = typename Ring<F>::Right;

  const Tokens<F>& tokens;
  const int count;  // of the entries before the tokens
  const Ring<F>& ring = tokens.ring;
  const DelayedStep& s = tokens.s;
  const StepLayout& layout = tokens.layout;
  const int P = ring.P, N = ring.N, g = ring.g, c = ring.c, shift = ring.rank_shift, ranks = ring.ranks;
  const int columns = tokens.columns, entries = count + tokens.T, rows = entries << shift;

  // Later tokens, and what pads the entries, keep these zeros.
  MAMBA3_DEVICE void clear_scores() const {
#pragma unroll 1
    for (int i = ring_thread(); i < layout.score_bytes / 16; i += kRingThreads) shared_at<uint4>(layout.scores)[i] = {};
  }

  // The warps take the tiles in turn. A token's score for itself carries a D that serves the whole head.
  MAMBA3_DEVICE void find_scores() const {
    const float skip = tokens.skip();
#pragma unroll 1
    for (int left = 0; left < columns; left += 8) {
#pragma unroll 1
      for (int first = 16 * ((ring_warp() + left / 4) % kRingWarps); first < rows; first += 16 * kRingWarps) {
        float sums[4];
        times_queries(sums, left, [&](int n) { return keys(first, n); });
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = first + g + i / 2 * 8, column = left + 2 * c + (F::kR > 1 ? 0 : i % 2);
          const int t = column >> shift, entry = row >> shift, own = left + 2 * c + i % 2;
          if (column >= columns || entry > count + t) continue;
          const float score = fmaf(sums[i], tokens.weights(t)[entry], row == (count << shift) + own ? skip : 0);
          reinterpret_cast<Element<Tokens<F>::kKeys>*>(scores(row & (ranks - 1), own))[entry].set(score);
        }
      }
    }
  }

  // With a norm, a first pass finds each column's sum of squares.
  MAMBA3_DEVICE void write() const {
    if (MAMBA3_SELDOM(s.norm_weight.data)) find_squares();
#pragma unroll 1
    for (int left = 0; left < columns; left += 8) {
#pragma unroll 1
      for (int tile = ring_warp(); tile < P / 16; tile += kRingWarps) {
        float Y[4];
        find_ranks(Y, tile, left);
        if (MAMBA3_SELDOM(s.norm_weight.data)) normalize(Y, tile, left);
        finish(Y, tile, left);
      }
    }
  }

 private:
  MAMBA3_DEVICE Key* scores(int r, int column) const {
    return shared_at<Key>(layout.scores) + (r * columns + column) * layout.score_stride;
  }
  MAMBA3_DEVICE float* shares(int column) const { return shared_at<float>(layout.squares) + column * kRingWarps; }

  // The token and the rank of this lane's column `e` from `left`. Past the last token, that repeats.
  MAMBA3_DEVICE int token(int left, int e) const {
    return min((left + 2 * c + (F::kR > 1 ? 0 : e)) >> shift, tokens.T - 1);
  }
  MAMBA3_DEVICE int rank(int e) const { return (2 * c + e) & (ranks - 1); }

  // 16 elements of row g, from `row` on.
  MAMBA3_DEVICE Right right(const Key* row) const {
    Right B;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (F::kNarrow) {
        B.term[0][i] = *reinterpret_cast<const uint32_t*>(row + 8 * i + 2 * c);
      } else {
        B.set(i, *reinterpret_cast<const float2*>(row + 8 * i + 2 * c));
      }
    }
    return B;
  }

  // sums = A Q^T for 8 columns from `left`, where operand(n) is A's 16 columns from n.
  template <class Operand>
  MAMBA3_DEVICE void times_queries(float (&sums)[4], int left, Operand operand) const {
    float chains[2][4] = {};  // two, so that a product need not wait for the last
    if constexpr (F::kUsual) {
      const uint32_t query = shared_address(tokens.query(min(left + lane() % 8, columns - 1)) + lane() / 8 * 8);
#pragma unroll
      for (int n = 0; n < F::kN; n += 32) {
        uint32_t m[4];
        load_matrices<false>(m, query + n * sizeof(Key));
        warp_mma(chains[0], operand(n).term[0], m), warp_mma(chains[1], operand(n + 16).term[0], m + 2);
      }
    } else {
      const Key* const query = tokens.query(min(left + g, columns - 1));
      constexpr int kUnrolled = F::kN ? F::kN / 32 : 1;
#pragma unroll kUnrolled
      for (int n = 0; n < N; n += 32) {
        multiply_terms(chains[0], operand(n), right(query + n));
        if (n + 16 < N) multiply_terms(chains[1], operand(n + 16), right(query + n + 16));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = chains[0][i] + chains[1][i];
  }

  MAMBA3_DEVICE Left keys(int first, int n) const {
    Left K;
    if constexpr (F::kNarrow) {
      load_matrices<false>(K.term[0],
                           shared_address(ring.key(min(first + lane() % 16, rows - 1)) + lane() / 16 * 8) + 2 * n);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        K.set(i,
              *reinterpret_cast<const float2*>(ring.key(min(first + g + i % 2 * 8, rows - 1)) + n + i / 2 * 8 + 2 * c));
      }
    }
    return K;
  }

  // V^T for one tile of the state and 16 entries from `first`. Past the last entry, that repeats.
  MAMBA3_DEVICE Left values(int tile, int first) const {
    Left V;
    if constexpr (F::kNarrow) {
      const int entry = min(first + lane() / 16 * 8 + lane() % 8, entries - 1);
      load_matrices<true>(V.term[0], shared_address(ring.values(entry)) + 2 * (16 * tile + lane() / 8 % 2 * 8));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int entry = first + i / 2 * 8 + 2 * c, p = 16 * tile + i % 2 * 8 + g;
        V.set(i, {ring.value(min(entry, entries - 1), p), ring.value(min(entry + 1, entries - 1), p)});
      }
    }
    return V;
  }

  // S Q^T. A narrow pool reads the upper plane alone, as the scan rounds the state that enters a product.
  MAMBA3_DEVICE void state_times_queries(float (&sums)[4], int tile, int left) const {
    constexpr int kAhead = F::kNarrow ? 0 : F::kN / 16;  // where N is known, all loads are in flight together
    uint4 lower[kAhead + 1];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) lower[i] = ring.load_lower(tile, 16 * i);
    times_queries(sums, left, [&](int n) {
      const uint4 upper = ring.upper()[ring.fragment(tile, n)];
      Left S{{{upper.x, upper.y, upper.z, upper.w}}};
      if constexpr (!F::kNarrow) {
        const StateFragment whole(upper, kAhead ? lower[kAhead ? n / 16 : 0] : ring.load_lower(tile, n));
#pragma unroll
        for (int i = 0; i < 4; ++i) S.set(i, {whole.x[2 * i], whole.x[2 * i + 1]});
      }
      return S;
    });
  }

  // Y^T, with the skip connection.
  MAMBA3_DEVICE void find_ranks(float (&Y)[4], int tile, int left) const {
    state_times_queries(Y, tile, left);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int p = 16 * tile + g + i / 2 * 8, t = token(left, i % 2);
      Y[i] *= tokens.weights(t)[kStateLane];
      if (F::kUsual || !s.D.data) continue;
      Y[i] = fmaf(read(s.D, tokens.head, p), ring.value(count + t, p) * ring.mimo(layout.mimo_v, rank(i % 2), p), Y[i]);
    }
#pragma unroll 1
    for (int first = 0; first < entries; first += 16) {
      const Left V = values(tile, first);
      constexpr int kUnrolled = F::kUsual ? F::kR : 1;
#pragma unroll kUnrolled
      for (int r = 0; r < ring.R; ++r) {
        float sums[4] = {};
        multiply_terms(sums, V, right(scores(r, min(left + g, columns - 1)) + first));
#pragma unroll
        for (int i = 0; i < 4; ++i) Y[i] = fmaf(sums[i], ring.mimo(layout.mimo_v, r, 16 * tile + g + i / 2 * 8), Y[i]);
      }
    }
  }

  MAMBA3_DEVICE void find_squares() const {
#pragma unroll 1
    for (int left = 0; left < columns; left += 8) {
      float squares[2] = {};
#pragma unroll 1
      for (int tile = ring_warp(); tile < P / 16; tile += kRingWarps) {
        float Y[4];
        find_ranks(Y, tile, left);
#pragma unroll
        for (int i = 0; i < 4; ++i) squares[i % 2] = fmaf(Y[i], Y[i], squares[i % 2]);
      }
      sum_and_deal<2, 4>(squares);
      if (lane() % 16 < 4) shares(left + 2 * c + lane() / 16)[ring_warp()] = squares[0];
    }
    __syncthreads();  // publishes the warps' sums of squares
  }

  MAMBA3_DEVICE void normalize(float (&Y)[4], int tile, int left) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const share = shares(left + 2 * c + i % 2);
      const float mean = (share[0] + share[1] + share[2] + share[3]) * fast_reciprocal(P);
      const int64_t at = int64_t{tokens.head} * P + 16 * tile + g + i / 2 * 8;
      Y[i] *= fast_rsqrt(mean + s.norm_eps) * read_at(s.norm_weight.data, s.norm_weight.dtype, at);
    }
  }

  // The gate and the sum over ranks.
  MAMBA3_DEVICE void finish(float (&Y)[4], int tile, int left) const {
    const int top = 16 * tile + g;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      Y[i] = rank(i % 2) < ring.R ? Y[i] * ring.mimo(layout.mimo_o, rank(i % 2), top + i / 2 * 8) : 0;
    if (s.z.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float z = read_at(tokens.gates(token(left, i % 2)), ring.dtype, top + i / 2 * 8);
        Y[i] *= silu(z * ring.mimo(layout.mimo_z, rank(i % 2), top + i / 2 * 8));
      }
    }
    const int64_t width = s.pool.H * P;
    const int64_t first = (int64_t{tokens.span.batch} * s.S + tokens.span.first) * width + tokens.head * P + top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (shift > 0 && i % 2 == 1) continue;
      if (shift > 0) Y[i] += Y[i | 1];
      if (shift > 1) Y[i] += __shfl_xor_sync(kAllLanes, Y[i], 1);
      if (shift > 2) Y[i] += __shfl_xor_sync(kAllLanes, Y[i], 2);
      if (left + 2 * c + i % 2 >= columns || rank(i % 2) != 0) continue;
      write_at(s.y, F::kNarrow ? Dtype::Bfloat16 : s.y_dtype, first + token(left, i % 2) * width + i / 2 * 8, Y[i]);
    }
  }
};

}  // namespace mamba3
