// The three forms of a product's operands, behind the functions of tile.cuh. Sums are float32 in all of them.
//
//   Bf16  has float32's range
//   F16   is eight times as precise, for numbers that were scaled into its range
//   F32   is the sum of two bfloat16 terms, and takes three products. It is good to about 2^-17
#pragma once

#include "device/tile.cuh"

namespace mamba3 {

struct HalfTile : Tile {};
struct HalfFragment : Fragment {};

struct SplitTile {
  Tile high, low;
  MAMBA3_DEVICE uint32_t address() const { return high.address(); }
};

struct SplitFragment {
  Fragment high, low;
};

template <class Type>
struct Operand {
  using Tile = mamba3::Tile;
  using Fragment = mamba3::Fragment;
  static MAMBA3_DEVICE Fragment round(const Accumulator& sums) { return pack(sums); }
};

template <>
struct Operand<F16> {
  using Tile = HalfTile;
  using Fragment = HalfFragment;
  static MAMBA3_DEVICE Fragment round(const Accumulator& sums) { return {pack<F16>(sums)}; }
};

template <>
struct Operand<F32> {
  using Tile = SplitTile;
  using Fragment = SplitFragment;
  static MAMBA3_DEVICE Fragment round(const Accumulator& sums) { return {pack(sums), pack_remainder(sums)}; }
};

MAMBA3_DEVICE Accumulator numbers(const Fragment& packed) { return unpack(packed); }
MAMBA3_DEVICE Accumulator numbers(const HalfFragment& packed) { return unpack<F16>(packed); }

MAMBA3_DEVICE Accumulator numbers(const SplitFragment& packed) {
  Accumulator sums = unpack(packed.high);
  add_elements(sums, unpack(packed.low));
  return sums;
}

MAMBA3_DEVICE void pin(SplitFragment& packed) { pin(packed.high), pin(packed.low); }

template <Order O>
MAMBA3_DEVICE SplitFragment load(const SplitTile& tile) {
  return {load<O>(tile.high), load<O>(tile.low)};
}

template <Order O>
MAMBA3_DEVICE void store(SplitTile& tile, const SplitFragment& packed) {
  store<O>(tile.high, packed.high), store<O>(tile.low, packed.low);
}

template <Into I, Order B>
MAMBA3_DEVICE void multiply(Accumulator& d, const HalfFragment& a, const HalfTile& b) {
  multiply_as<F16, I, B>(d, a, b);
}

template <Into I, Order A, Order B>
MAMBA3_DEVICE void multiply(Accumulator& d, const HalfTile& a, const HalfTile& b) {
  multiply_as<F16, I, A, B>(d, a, b);
}

// The small terms come first, because tensor cores truncate their sums.
template <Into I, Order B>
MAMBA3_DEVICE void multiply(Accumulator& d, const SplitFragment& a, const SplitTile& b) {
  multiply<I, B>(d, a.low, b.high), multiply<kAdd, B>(d, a.high, b.low), multiply<kAdd, B>(d, a.high, b.high);
}

template <Into I, Order A, Order B>
MAMBA3_DEVICE void multiply(Accumulator& d, const SplitTile& a, const SplitTile& b) {
  multiply<I, A, B>(d, a.low, b.high), multiply<kAdd, A, B>(d, a.high, b.low), multiply<kAdd, A, B>(d, a.high, b.high);
}

}  // namespace mamba3
