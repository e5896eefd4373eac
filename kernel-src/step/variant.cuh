// Variants to be timed.
#pragma once

#include <cstdlib>

#include "device/dependent_launch.cuh"
#include "device/launch.cuh"

namespace mamba3 {

inline int variant() {
  const char* text = std::getenv("M3V");
  return text ? std::atoi(text) : 0;
}

template <auto Kernel, class... Parameters>
cudaError_t launch_variant(int64_t blocks, int threads, int bytes, cudaStream_t stream, const Parameters&... p) {
  const int v = variant(), least = (v >> 24) * 1024;
  if (least) allow_shared<Kernel, 99 * 1024>();
  bytes = bytes < least ? least : bytes;
  if (v & 4) return launch(Kernel, blocks, threads, bytes, stream, p...);
  return launch_dependent<Kernel>(blocks, threads, bytes, stream, p...);
}

MAMBA3_DEVICE void touch_if(int v, bool wanted, const void* address) {
  if (v & 8) return;
#ifdef __CUDA_ARCH__
  if (v & 64) {
    if (wanted) asm volatile("{.reg .b32 x; ld.volatile.global.b32 x, [%0];}" ::"l"(address));
    return;
  }
#endif
  prefetch_to_l2_if(wanted, address);
}

MAMBA3_DEVICE uint64_t policy(int which) {
  return which == 0 ? 0x1000000000000000 : which == 1 ? 0x12F0000000000000 : 0x14F0000000000000;
}

template <class Bits>
MAMBA3_DEVICE Bits load_variant(int v, bool wanted, const Bits* address) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Bits) == 16) {
    uint4 x{};
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, "
        "[%4], %6;}"
        : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
        : "l"(address), "r"(int{wanted}), "l"(policy(v >> 8 & 3)));
    return x;
  }
#endif
  return load_if(wanted, address);
}

template <class Bits>
MAMBA3_DEVICE void store_variant(int v, bool wanted, Bits* address, Bits x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Bits) == 16) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %6;}" ::"l"(
            address),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(int{wanted}), "l"(policy(v >> 10 & 3)));
    return;
  }
#endif
  store_if(wanted, address, x);
}

}  // namespace mamba3
