// Hopper's warpgroup product of 64 x 16 by 16 x 64 in 16 bits, on operands in the 128-byte swizzle (sm_90a only).
#pragma once

#include "device/ptx.cuh"

namespace mamba3::wgmma {

constexpr uint32_t kGroup = 1024 >> 4;  // between groups of 8 rows, in a descriptor's units of 16 bytes

// Where dynamic shared memory starts in a kernel that has no other: just past the system's share. The compiler
// would derive it from the block's rank in a cluster, and then keep every descriptor in a register.
constexpr uint32_t kSharedStart = 1024;

// Dynamic shared memory, as a constant, so that every tile's address is one. `opaque` hides the value until ptxas: the
// compiler's front end would turn sums with it into bitwise operations, which a load cannot take as its offset.
MAMBA3_DEVICE void* shared_start() {
  if (shared_address(dynamic_shared()) != kSharedStart) __trap();
  return __cvta_shared_to_generic(opaque(kSharedStart));
}

// A descriptor's leading offset, which an operand 64 wide never uses. It differs by side because ptxas 12.6 merges
// equal descriptors of a left and a right operand, after which a product reads the wrong tile.
enum Side : uint32_t { kLeft = 2 * kGroup, kRight = kGroup };

// The low half of an operand's descriptor, a constant. Adding to it moves the operand.
MAMBA3_DEVICE uint32_t locate(const void* operand, Side side) { return (side << 16) + (shared_address(operand) >> 4); }

MAMBA3_DEVICE uint64_t descriptor(uint32_t low) {
  constexpr uint32_t kSwizzle128 = 1u << 30;
  return uint64_t{kSwizzle128 | kGroup} << 32 | low;
}

#define MAMBA3_EIGHT(mode, i)                                                                                 \
  mode(d[i]), mode(d[i + 1]), mode(d[i + 2]), mode(d[i + 3]), mode(d[i + 4]), mode(d[i + 5]), mode(d[i + 6]), \
      mode(d[i + 7])
#define MAMBA3_SUMS(mode) MAMBA3_EIGHT(mode, 0), MAMBA3_EIGHT(mode, 8), MAMBA3_EIGHT(mode, 16), MAMBA3_EIGHT(mode, 24)
#define MAMBA3_TYPED(types, operands, ...)                                                                             \
  asm volatile(                                                                                                        \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                                              \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "                                                           \
      "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands \
          __VA_ARGS__)
#define MAMBA3_WGMMA(before, after, ...)                                                \
  if constexpr (Add && std::is_same_v<Type, F16>) {                                     \
    MAMBA3_TYPED("f16.f16", before ", 1, " after, : MAMBA3_SUMS("+f") : __VA_ARGS__);   \
  } else if constexpr (std::is_same_v<Type, F16>) {                                     \
    MAMBA3_TYPED("f16.f16", before ", 0, " after, : MAMBA3_SUMS("=f") : __VA_ARGS__);   \
  } else if constexpr (Add) {                                                           \
    MAMBA3_TYPED("bf16.bf16", before ", 1, " after, : MAMBA3_SUMS("+f") : __VA_ARGS__); \
  } else {                                                                              \
    MAMBA3_TYPED("bf16.bf16", before ", 0, " after, : MAMBA3_SUMS("=f") : __VA_ARGS__); \
  }

// Both operands in shared memory. An operand is "across" when the summed index picks its row.
template <class Type, bool Add, bool AcrossA, bool AcrossB>
MAMBA3_DEVICE void multiply(float* d, uint32_t a, uint32_t b) {
  MAMBA3_WGMMA("%32, %33", "1, 1, %34, %35;", "l"(descriptor(a)), "l"(descriptor(b)), "n"(int{AcrossA}),
               "n"(int{AcrossB}))
}

// The first operand in registers.
template <class Type, bool Add, bool AcrossB>
MAMBA3_DEVICE void multiply(float* d, const uint32_t* a,
                            uint32_t b){MAMBA3_WGMMA("{%32, %33, %34, %35}, %36", "1, 1, %37;", "r"(a[0]), "r"(a[1]),
                                                     "r"(a[2]), "r"(a[3]), "l"(descriptor(b)), "n"(int{AcrossB}))}

// Keeps the compiler from moving a use of these registers past a fence or a wait.
MAMBA3_DEVICE void pin(float* d) {
  asm volatile("" : MAMBA3_SUMS("+f")::"memory");
}
MAMBA3_DEVICE void pin(uint32_t* d) { asm volatile("" : MAMBA3_EIGHT("+r", 0), MAMBA3_EIGHT("+r", 8)::"memory"); }

#undef MAMBA3_WGMMA
#undef MAMBA3_TYPED
#undef MAMBA3_SUMS
#undef MAMBA3_EIGHT

MAMBA3_DEVICE void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MAMBA3_DEVICE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
MAMBA3_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
MAMBA3_DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

}  // namespace mamba3::wgmma
