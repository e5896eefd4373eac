// The PTX that the kernels use, one named primitive an instruction. Everything here serves sm_80 and later.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#define MAMBA3_DEVICE __device__ __forceinline__
#define MAMBA3_SELDOM(condition) __builtin_expect(static_cast<bool>(condition), false)

namespace mamba3 {

// ---- Shared memory

MAMBA3_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

MAMBA3_DEVICE unsigned char* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return bytes;
}

MAMBA3_DEVICE uint32_t load_shared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// Starts a copy of 16 bytes, or of 16 zeros without touching `source`.
MAMBA3_DEVICE void copy_async_16(uint32_t target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for the first `bytes` of 16, and zeros after those.
MAMBA3_DEVICE void copy_async_bytes_if(bool wanted, uint32_t target, const void* source, int bytes) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::"r"(target),
               "l"(source), "r"(bytes), "r"(int{wanted})
               : "memory");
}

MAMBA3_DEVICE void copy_async_8(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
}

MAMBA3_DEVICE void copy_async_4_if(bool wanted, uint32_t target, const void* source) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(target),
               "l"(source), "r"(int{wanted})
               : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
MAMBA3_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

MAMBA3_DEVICE void prefetch_to_l2_if(bool wanted, const void* address) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address), "r"(int{wanted}));
}

// ---- Global memory, under a predicate: a branch would keep the compiler from overlapping the work around it

MAMBA3_DEVICE void store_if(bool wanted, float* address, float x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1;}" ::"l"(address), "f"(x),
               "r"(int{wanted}));
}

MAMBA3_DEVICE void store_if(bool wanted, uint2* address, uint2 x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(address), "r"(x.x),
               "r"(x.y), "r"(int{wanted}));
}

MAMBA3_DEVICE void store_if(bool wanted, uint4* address, uint4 x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(address),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(int{wanted}));
}

// For data that nobody reads again soon: L2 evicts it first.
MAMBA3_DEVICE void store_streaming_if(bool wanted, uint4* address, uint4 x) {
  asm volatile(
      "{.reg .pred p; .reg .b64 hint; setp.ne.b32 p, %5, 0; createpolicy.fractional.L2::evict_first.b64 hint, 1.0;"
      "@p st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, hint;}" ::"l"(address),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(int{wanted}));
}

// Zeros if not wanted. These loads leave nothing in L1.
MAMBA3_DEVICE float load_if(bool wanted, const float* address) {
  float x = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.L1::no_allocate.f32 %0, [%1];}"
               : "+f"(x)
               : "l"(address), "r"(int{wanted}));
  return x;
}

MAMBA3_DEVICE uint2 load_if(bool wanted, const uint2* address) {
  uint2 x{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];}"
               : "+r"(x.x), "+r"(x.y)
               : "l"(address), "r"(int{wanted}));
  return x;
}

MAMBA3_DEVICE uint4 load_if(bool wanted, const uint4* address) {
  uint4 x{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "l"(address), "r"(int{wanted}));
  return x;
}

// Four elements of 4 bytes if they are `wide`, and else of 2, in the low half. Zeros if not wanted. L1 keeps them.
MAMBA3_DEVICE uint4 load_vector_if(bool wanted, bool wide, const void* address) {
  uint4 x{};
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %5, 0; setp.ne.b32 q, %6, 0;"
      "@p ld.global.v2.b32 {%0, %1}, [%4]; @q ld.global.v2.b32 {%2, %3}, [%4 + 8];}"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(address), "r"(int{wanted}), "r"(int{wanted && wide}));
  return x;
}

// ---- Between thread blocks

// Sets a counter. Whoever acquires that value sees all that this thread has seen or written.
MAMBA3_DEVICE void release_if(bool wanted, int* counter, int value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.release.gpu.global.s32 [%0], %1;}" ::"l"(counter),
               "r"(value), "r"(int{wanted})
               : "memory");
}

// Waits until a counter has reached `least`.
MAMBA3_DEVICE void acquire_if(bool wanted, const int* counter, int least) {
  asm volatile(
      "{.reg .pred p; .reg .s32 seen; setp.ne.b32 p, %2, 0;"
      "again: @p ld.acquire.gpu.global.s32 seen, [%0]; setp.lt.and.s32 p, seen, %1, p; @p bra again;}" ::"l"(counter),
      "r"(least), "r"(int{wanted})
      : "memory");
}

// The same for many warps at once and for long waits: it sleeps between its looks.
MAMBA3_DEVICE void await_count(const int* counter, int least) {
  asm volatile(
      "{.reg .pred p; .reg .s32 seen;"
      "again: ld.acquire.gpu.global.s32 seen, [%0]; setp.lt.s32 p, seen, %1; @p nanosleep.u32 500; @p bra again;}" ::
          "l"(counter),
      "r"(least)
      : "memory");
}

// ---- 8 x 8 matrices of 16-bit values, one register each: lane 4g + c holds row g, columns 2c and 2c + 1

MAMBA3_DEVICE uint32_t transpose_matrix(uint32_t matrix) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

// Loads four matrices. Lane 8i + j gives the address of row j of matrix i.
template <bool Transposed>
MAMBA3_DEVICE void load_matrices(uint32_t* m, uint32_t row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  }
}

// The inverse of load_matrices.
template <bool Transposed>
MAMBA3_DEVICE void store_matrices(uint32_t row, const uint32_t* m) {
#if __CUDA_ARCH__ >= 900
  if constexpr (Transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]),
                 "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]), "r"(m[1]),
                 "r"(m[2]), "r"(m[3])
                 : "memory");
  }
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t address = __shfl_sync(~0u, row, 8 * i + lane / 4) + 4 * (lane % 4);
    const uint32_t word = Transposed ? transpose_matrix(m[i]) : m[i];
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
  }
#endif
}

struct Bf16;
struct F16;
struct F32 {};

// d (16 x 8, float32) += a (16 x 16) * b (16 x 8), by one warp.
template <class Type = Bf16>
MAMBA3_DEVICE void warp_mma(float* d, const uint32_t* a, const uint32_t* b) {
#define MAMBA3_MMA(types)                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types        \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
               "{%0, %1, %2, %3};"                                   \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Type, F16>) {
    MAMBA3_MMA("f16.f16");
  } else {
    MAMBA3_MMA("bf16.bf16");
  }
#undef MAMBA3_MMA
}

MAMBA3_DEVICE uint32_t max_lanes(uint32_t x) { return __reduce_max_sync(~0u, x); }

// ---- Pairs of 16-bit floats in one register, the first in the low half

struct Bf16 {
  static MAMBA3_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static MAMBA3_DEVICE float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
  static MAMBA3_DEVICE uint32_t add(uint32_t a, uint32_t b) {
    uint32_t sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3f803f80u), "r"(b));
    return sum;
  }
  // Adds the product of the two halves of `factors` to both halves of `pair`.
  static MAMBA3_DEVICE uint32_t add_product(uint32_t pair, uint32_t factors) {
    asm("{.reg .b16 x, y; .reg .b32 xx, yy; mov.b32 {x, y}, %1; mov.b32 xx, {x, x}; mov.b32 yy, {y, y}; "
        "fma.rn.bf16x2 %0, xx, yy, %0;}"
        : "+r"(pair)
        : "r"(factors));
    return pair;
  }
};

struct F16 {
  static MAMBA3_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static MAMBA3_DEVICE float2 unpack(uint32_t pair) {
    float2 result;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(result.x), "=f"(result.y)
        : "r"(pair));
    return result;
  }
};

// ---- Additions that L2 makes itself, from sm_90 on. The thread does not wait for them

#if __CUDA_ARCH__ >= 900
#define MAMBA3_ADDS_IN_MEMORY

#define MAMBA3_ADD_IF(operation, words, ...)                                                       \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p red.global.add." operation " [%0], " words \
               ";}" ::"l"(address),                                                                \
               "r"(int{wanted}), __VA_ARGS__)

MAMBA3_DEVICE void add_if(Bf16, bool wanted, uint2* address, uint2 x) {
  MAMBA3_ADD_IF("noftz.v2.bf16x2", "{%2, %3}", "r"(x.x), "r"(x.y));
}

MAMBA3_DEVICE void add_if(Bf16, bool wanted, uint4* address, uint4 x) {
  MAMBA3_ADD_IF("noftz.v4.bf16x2", "{%2, %3, %4, %5}", "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

MAMBA3_DEVICE void add_if(F16, bool wanted, uint2* address, uint2 x) {
  MAMBA3_ADD_IF("noftz.v2.f16x2", "{%2, %3}", "r"(x.x), "r"(x.y));
}

MAMBA3_DEVICE void add_if(F32, bool wanted, uint2* address, uint2 x) {
  MAMBA3_ADD_IF("v2.f32", "{%2, %3}", "f"(__uint_as_float(x.x)), "f"(__uint_as_float(x.y)));
}

MAMBA3_DEVICE void add_if(F32, bool wanted, uint4* address, uint4 x) {
  MAMBA3_ADD_IF("v4.f32", "{%2, %3, %4, %5}", "f"(__uint_as_float(x.x)), "f"(__uint_as_float(x.y)),
                "f"(__uint_as_float(x.z)), "f"(__uint_as_float(x.w)));
}

#undef MAMBA3_ADD_IF
#endif

// ---- One-instruction functions

MAMBA3_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MAMBA3_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MAMBA3_DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MAMBA3_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Hides a value's origin, so that what is derived from it is not hoisted out of a loop and kept in registers.
MAMBA3_DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

}  // namespace mamba3
