// 64 x 64 matrices held by a block of four warps, and their products.
//
// In registers, lane 4g + c of warp w holds rows 16w + g + 8h and columns 8j + 2c + e, for h, e < 2 and j < 8.
// Products run on wgmma where the target has it and on mma.sync elsewhere, with the same layouts.
#pragma once

#include "device/ptx.cuh"
#include "device/warp.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "device/sm90/wgmma.cuh"
#define MAMBA3_HOPPER
#endif

namespace mamba3 {

constexpr int kTile = 64;
constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

// All of a kernel's shared memory.
template <class Layout>
MAMBA3_DEVICE Layout& shared_memory() {
#ifdef MAMBA3_HOPPER
  return *static_cast<Layout*>(wgmma::shared_start());
#else
  return *reinterpret_cast<Layout*>(dynamic_shared());
#endif
}

// The byte offset of a row's 16-byte piece. The swizzle keeps rows and columns alike free of bank conflicts.
MAMBA3_DEVICE uint32_t swizzle(int row, int piece) { return row * 128 + ((piece ^ (row & 7)) << 4); }

// 16-bit values, in shared memory.
struct alignas(1024) Tile {
  uint16_t bits[kTile * kTile];
  MAMBA3_DEVICE uint32_t address() const { return shared_address(this); }
};

// 16-bit values, in registers.
struct Fragment {
  uint32_t x[16];
  MAMBA3_DEVICE uint32_t& at(int j, int h) { return x[2 * j + h]; }
  MAMBA3_DEVICE uint32_t at(int j, int h) const { return x[2 * j + h]; }
};

// float32, in registers.
struct Accumulator {
  float x[32];
  MAMBA3_DEVICE float& at(int j, int h, int e) { return x[4 * j + 2 * h + e]; }
  MAMBA3_DEVICE float at(int j, int h, int e) const { return x[4 * j + 2 * h + e]; }
};

template <class Type = Bf16>
MAMBA3_DEVICE Fragment pack(const Accumulator& sums) {
  Fragment packed;
#pragma unroll
  for (int i = 0; i < 16; ++i) packed.x[i] = Type::pack(sums.x[2 * i], sums.x[2 * i + 1]);
  return packed;
}

template <class Type = Bf16>
MAMBA3_DEVICE Accumulator unpack(const Fragment& packed) {
  Accumulator sums;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 pair = Type::unpack(packed.x[i]);
    sums.x[2 * i] = pair.x;
    sums.x[2 * i + 1] = pair.y;
  }
  return sums;
}

// What `pack` drops, itself in bfloat16.
MAMBA3_DEVICE Fragment pack_remainder(Accumulator sums) {
  const Accumulator kept = unpack(pack(sums));
#pragma unroll
  for (int i = 0; i < 32; ++i) sums.x[i] -= kept.x[i];
  return pack(sums);
}

MAMBA3_DEVICE void scale(Accumulator& sums, float factor) {
#pragma unroll
  for (int i = 0; i < 32; ++i) sums.x[i] *= factor;
}

MAMBA3_DEVICE void add_elements(Accumulator& sums, const Accumulator& terms) {
#pragma unroll
  for (int i = 0; i < 32; ++i) sums.x[i] += terms.x[i];
}

MAMBA3_DEVICE void multiply_elements(Accumulator& sums, const Accumulator& factors) {
#pragma unroll
  for (int i = 0; i < 32; ++i) sums.x[i] *= factors.x[i];
}

// Of a thread's own elements.
MAMBA3_DEVICE float inner_product(const Accumulator& a, const Accumulator& b) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i % 4] = fmaf(a.x[i], b.x[i], sums[i % 4]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Which of a tile's indices is meant: a warp's 16 rows of a matrix are 16 rows of the tile, or 16 of its columns.
enum Order : bool { kPlain = false, kTransposed = true };

// This lane's address for the 16 x 16 piece at (16 * own, 16 * other) of the matrix.
template <Order O>
MAMBA3_DEVICE uint32_t piece_address(const Tile& tile, int own, int other) {
  const int l = lane();
  return O == kPlain ? tile.address() + 2048 * own + swizzle(l & 15, 2 * other + (l >> 4))
                     : tile.address() + 2048 * other + swizzle((l >> 4) * 8 + (l & 7), 2 * own + (l >> 3 & 1));
}

template <Order O>
MAMBA3_DEVICE Fragment load(const Tile& tile) {
  Fragment packed;
#pragma unroll
  for (int i = 0; i < 4; ++i) load_matrices<O>(packed.x + 4 * i, piece_address<O>(tile, warp(), i));
  return packed;
}

template <Order O>
MAMBA3_DEVICE void store(Tile& tile, const Fragment& packed) {
#pragma unroll
  for (int i = 0; i < 4; ++i) store_matrices<O>(piece_address<O>(tile, warp(), i), packed.x + 4 * i);
}

// On Hopper products and bulk copies go through the async proxy. This orders the thread's loads and stores of shared
// memory before any of those that follow a later barrier.
MAMBA3_DEVICE void fence_tiles() {
#ifdef MAMBA3_HOPPER
  wgmma::fence_shared();
#endif
}

// A barrier after which products may read the tiles that any warp has stored, and bulk copies may overwrite those that
// any warp has loaded.
MAMBA3_DEVICE void publish_tiles() {
  fence_tiles();
  __syncthreads();
}

template <class Registers>
MAMBA3_DEVICE void pin(Registers& registers) {
#ifdef MAMBA3_HOPPER
  wgmma::pin(registers.x);
#endif
}

// Products are asynchronous: begin_products, any number of multiply, end_products. Their registers and tiles must
// stay untouched until await_products. The first and the last name the registers that the products use.
template <class... Registers>
MAMBA3_DEVICE void begin_products(Registers&... registers) {
#ifdef MAMBA3_HOPPER
  (pin(registers), ...);
  wgmma::fence_registers();
#endif
}

MAMBA3_DEVICE void end_products() {
#ifdef MAMBA3_HOPPER
  wgmma::commit();
#endif
}

// Waits for all but the last `Pending` groups of products.
template <int Pending, class... Registers>
MAMBA3_DEVICE void await_products(Registers&... registers) {
#ifdef MAMBA3_HOPPER
  wgmma::wait<Pending>();
  (pin(registers), ...);
#else
  __syncwarp();
#endif
}

enum Into : bool { kSet = false, kAdd = true };

// The distance between two 16-wide steps of the summed index, in a wgmma descriptor's units of 16 bytes.
constexpr int kStepAlongRows = 2, kStepAcrossRows = 128;

// d = a * b or d += a * b, where the tile holds b (kPlain) or its transpose.
template <class Type, Into I, Order B>
MAMBA3_DEVICE void multiply_as(Accumulator& d, const Fragment& a, const Tile& b) {
#ifdef MAMBA3_HOPPER
  constexpr bool kAcrossB = B == kPlain;
  const uint32_t right = wgmma::locate(&b, wgmma::kRight);
  wgmma::multiply<Type, I, kAcrossB>(d.x, a.x, right);
#pragma unroll
  for (int k = 1; k < 4; ++k) {
    wgmma::multiply<Type, true, kAcrossB>(d.x, a.x + 4 * k, right + k * (kAcrossB ? kStepAcrossRows : kStepAlongRows));
  }
#else
  if constexpr (I == kSet) d = {};
  constexpr Order kOfTranspose = B == kPlain ? kTransposed : kPlain;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      uint32_t m[4];
      load_matrices<kOfTranspose>(m, piece_address<kOfTranspose>(b, n, k));
      const uint32_t first[] = {m[0], m[2]}, second[] = {m[1], m[3]};
      warp_mma<Type>(d.x + 8 * n, a.x + 4 * k, first);
      warp_mma<Type>(d.x + 8 * n + 4, a.x + 4 * k, second);
    }
  }
#endif
}

// The same, where a tile holds a (kPlain) or its transpose.
template <class Type, Into I, Order A, Order B>
MAMBA3_DEVICE void multiply_as(Accumulator& d, const Tile& a, const Tile& b) {
#ifdef MAMBA3_HOPPER
  constexpr bool kAcrossA = A == kTransposed, kAcrossB = B == kPlain;
  const uint32_t left = wgmma::locate(&a, wgmma::kLeft), right = wgmma::locate(&b, wgmma::kRight);
  wgmma::multiply<Type, I, kAcrossA, kAcrossB>(d.x, left, right);
#pragma unroll
  for (int k = 1; k < 4; ++k) {
    wgmma::multiply<Type, true, kAcrossA, kAcrossB>(d.x, left + k * (kAcrossA ? kStepAcrossRows : kStepAlongRows),
                                                    right + k * (kAcrossB ? kStepAcrossRows : kStepAlongRows));
  }
#else
  multiply_as<Type, I, B>(d, load<A>(a), b);
#endif
}

// Both, in bfloat16. operands.cuh has the other forms.
template <Into I, Order B>
MAMBA3_DEVICE void multiply(Accumulator& d, const Fragment& a, const Tile& b) {
  multiply_as<Bf16, I, B>(d, a, b);
}

template <Into I, Order A, Order B>
MAMBA3_DEVICE void multiply(Accumulator& d, const Tile& a, const Tile& b) {
  multiply_as<Bf16, I, A, B>(d, a, b);
}

}  // namespace mamba3
