// Adjacent elements that one instruction moves, of a tensor whose dtype is known at compile time.
#pragma once

#include <cstring>

#include "device/values.cuh"

namespace mamba3 {

// The elements in 16 bytes.
template <Dtype D>
constexpr int kWidestPack = 16 / sizeof(Element<D>);

template <Dtype D>
MAMBA3_DEVICE Element<D>* elements(const Values& t, int64_t at) {
  return static_cast<Element<D>*>(t.data) + at;
}

// Loading converts nothing, so that many loads can be in flight at once. An unwanted load gives zeros.
template <Dtype D, int Count>
struct Pack {
  static constexpr int kBytes = Count * sizeof(Element<D>);
  using Word =
      std::conditional_t<Count == 1, Element<D>,
                         std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>;
  static_assert(sizeof(Word) == kBytes);

  Word word;

  MAMBA3_DEVICE void load(bool wanted, const Element<D>* source) {
    word = {};
    if (wanted) word = *reinterpret_cast<const Word*>(source);
  }

  // For what no other thread of the block reads.
  MAMBA3_DEVICE void load_once(bool wanted, const Element<D>* source) {
    if constexpr (kBytes >= 8) {
      word = load_if(wanted, reinterpret_cast<const Word*>(source));
    } else {
      load(wanted, source);
    }
  }

  MAMBA3_DEVICE void get(float* x) const {
    if constexpr (Count == 1) {
      x[0] = word.get();
    } else {
      uint32_t parts[kBytes / 4];
      memcpy(parts, &word, kBytes);
#pragma unroll
      for (int i = 0; i < kBytes / 4; ++i) {
        if constexpr (D == Dtype::Float32) {
          x[i] = __uint_as_float(parts[i]);
        } else {
          const float2 pair = Pairs::unpack(parts[i]);
          x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
        }
      }
    }
  }

  static MAMBA3_DEVICE Word round(const float* x) {
    Word word;
    if constexpr (Count == 1) {
      word.set(x[0]);
    } else {
      uint32_t parts[kBytes / 4];
#pragma unroll
      for (int i = 0; i < kBytes / 4; ++i) {
        parts[i] = D == Dtype::Float32 ? __float_as_uint(x[i]) : Pairs::pack(x[2 * i], x[2 * i + 1]);
      }
      memcpy(&word, parts, kBytes);
    }
    return word;
  }

  static MAMBA3_DEVICE void store(bool wanted, Element<D>* target, const float* x) {
    const Word word = round(x);
    if constexpr (kBytes >= 8) {
      store_if(wanted, reinterpret_cast<Word*>(target), word);
    } else {
      if (wanted) *reinterpret_cast<Word*>(target) = word;
    }
  }

 private:
  using Pairs = std::conditional_t<D == Dtype::Bfloat16, Bf16, F16>;
};

// Whether `axis` is contiguous, and every line along it starts at a multiple of `count` elements. The stride of an
// axis of one element must have been set to 0. An absent tensor fits.
inline bool fits_packs(const Values& t, int axis, int count) {
  int64_t offsets = reinterpret_cast<intptr_t>(t.data) / (t.dtype == Dtype::Float32 ? 4 : 2);
  for (int other = 0; other < 4; ++other) offsets |= other == axis ? 0 : t.stride[other];
  return !t.data || (t.stride[axis] == 1 && offsets % count == 0);
}

template <class Integer>
constexpr Integer pieces(Integer size, int piece) {
  return (size + piece - 1) / piece;
}

}  // namespace mamba3
