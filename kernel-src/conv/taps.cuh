// The arithmetic of one channel at one token, which every layout shares.
#pragma once

#include "conv.h"
#include "device/functions.cuh"
#include "device/pack.cuh"
#include "device/warp.cuh"

namespace mamba3 {

constexpr int kTaps = Filter::kTaps;
constexpr int kReach = kTaps - 1;

// A channel's parameters, or their gradients. weight[k] belongs to the token k before the present one.
struct Taps {
  float weight[kTaps], bias;
};

// Without a branch, so that the loads are in flight together. Taps past W repeat the last: Links leaves them out.
MAMBA3_DEVICE Taps read_taps(const Filter& f, int channel) {
  Taps taps;
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    taps.weight[k] = read_at(f.weight.data, f.weight.dtype, channel * f.W + max(f.W - 1 - k, 0));
  }
  const bool biased = f.bias.data;
  const float bias = read_at(biased ? f.bias.data : f.weight.data, biased ? f.bias.dtype : f.weight.dtype, channel);
  taps.bias = biased ? bias : 0;
  return taps;
}

MAMBA3_DEVICE void write_part(const ConvGradients& d, int W, int64_t part, int channel, const Taps& sums) {
  float* const last = d.weight.data + part * d.weight.size + channel * W + W - 1;
#pragma unroll
  for (int k = 0; k < kTaps; ++k) store_if(k < W, last - k, sums.weight[k]);
  store_if(d.bias.data != nullptr, d.bias.data + part * d.bias.size + channel, sums.bias);
}

// The initial state's value for the token k before the first, or past W its oldest.
MAMBA3_DEVICE float read_initial(const Conv& c, int64_t batch, int channel, int k) {
  return read(c.initial, batch, channel, max(c.filter.W - 1 - k, 0));
}

// Which earlier tokens each of up to 30 tokens sees. What it does not see is skipped, never multiplied by zero, so
// a NaN stays in its sequence. Padding sees no other token, and no other token sees it.
class Links {
 public:
  // From token `first` on, where -30 <= first < S + kTaps. Tokens past the end see nothing.
  MAMBA3_DEVICE Links(const Conv& c, int64_t batch, int first) {
    const int bit = first + 32 - (kReach - 1);
    uint32_t openings = 0;
    if (c.flags) {
      const TokenFlags* words = c.flags + batch * flag_words(c.S) + (bit >> 5);
      const TokenFlags low = words[0], high = words[1];
      openings = (uint64_t{high.opens} << 32 | low.opens) >> (bit & 31);
      padding_ = (uint64_t{high.padding} << 32 | low.padding) >> (bit & 31) >> (kReach - 1);
    }
    uint32_t unbroken = (1u << min(max(c.S - first, 0), 31)) - 1;
#pragma unroll
    for (int k = 1; k < kTaps; ++k) {
      unbroken &= k < c.filter.W ? ~openings >> (kReach - k) : 0;
      back_[k - 1] = unbroken;
    }
  }

  MAMBA3_DEVICE bool sees(int token, int k) const { return back_[k - 1] & 1u << token; }
  MAMBA3_DEVICE bool is_padding(int token) const { return padding_ & 1u << token; }

  // Kernels handle padding in a branch of its own, so that other tokens pay nothing for it.
  MAMBA3_DEVICE bool has_padding(int tokens) const { return padding_ & ((1u << tokens) - 1); }

 private:
  uint32_t back_[kReach], padding_ = 0;
};

// The links within one endless sequence, which cost nothing by the token.
struct Unbroken {
  int W;

  MAMBA3_DEVICE bool sees(int, int k) const { return k < W; }
  MAMBA3_DEVICE bool is_padding(int) const { return false; }
  MAMBA3_DEVICE bool has_padding(int) const { return false; }
};

// Before the activation. `x` points at the present token, which is number `token` of the links.
template <class Seen>
MAMBA3_DEVICE float convolve(const Taps& taps, const float* x, const Seen& links, int token) {
  float sum = fmaf(taps.weight[0], x[0], taps.bias);
#pragma unroll
  for (int k = 1; k < kTaps; ++k) {
    if (links.sees(token, k)) sum = fmaf(taps.weight[k], x[-k], sum);
  }
  return sum;
}

MAMBA3_DEVICE float activate(const Filter& f, float sum) {
  const float gate = sigmoid(sum);
  return f.silu ? sum * gate : sum;
}

// The gradient of `convolve`'s result.
template <class Seen>
MAMBA3_DEVICE float before_activation(const Filter& f, const Taps& taps, const float* x, const Seen& links, int token,
                                      float dout) {
  const float sum = convolve(taps, x, links, token), slope = silu_slope(sum, sigmoid(sum));
  return f.silu ? dout * slope : dout;
}

template <class Seen>
MAMBA3_DEVICE void add_to_sums(const float* x, const Seen& links, int token, float dsum, Taps& sums) {
  sums.weight[0] = fmaf(x[0], dsum, sums.weight[0]), sums.bias += dsum;
#pragma unroll
  for (int k = 1; k < kTaps; ++k) {
    if (links.sees(token, k)) sums.weight[k] = fmaf(x[-k], dsum, sums.weight[k]);
  }
}

// Sends the gradient of a token's output to its own dx, which it starts, and to the earlier ones. If the token is
// `counted`, also to the parameters' sums.
template <class Seen>
MAMBA3_DEVICE void differentiate(const Filter& f, const Taps& taps, const float* x, const Seen& links, int token,
                                 float dout, float* dx, bool counted, Taps& sums) {
  const float dsum = before_activation(f, taps, x, links, token, dout);
  dx[0] = taps.weight[0] * dsum;
#pragma unroll
  for (int k = 1; k < kTaps; ++k) {
    if (links.sees(token, k)) dx[-k] = fmaf(taps.weight[k], dsum, dx[-k]);
  }
  if (counted) add_to_sums(x, links, token, dsum, sums);
}

}  // namespace mamba3
