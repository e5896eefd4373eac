// Thread blocks of four warpgroups that have different jobs (sm_90a only). A warpgroup is one row of its block, so
// threadIdx.x runs to 128 and all of tile.cuh serves it.
#pragma once

#include "device/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MAMBA3_WARPGROUPS
#endif

namespace mamba3::warpgroups {

constexpr int kSize = 128, kCount = 4;

// Through a shuffle, so that the compiler knows that a warp's lanes agree.
MAMBA3_DEVICE int index() { return __shfl_sync(~0u, threadIdx.y, 0); }

// A barrier of that many warpgroups. `name` is 1 to 15.
MAMBA3_DEVICE void sync(int name, int groups) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(kSize * groups) : "memory");
}

// Counts towards such a barrier, without waiting for it.
MAMBA3_DEVICE void arrive(int name, int groups) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(kSize * groups) : "memory");
}

// Each thread starts with 128 registers. A warpgroup that asks for more waits until others have given them up.
template <int Count>
MAMBA3_DEVICE void take_registers() {
  if constexpr (Count > 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
  if constexpr (Count < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// A hint only: a block may move.
MAMBA3_DEVICE int multiprocessor() {
  int id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

// ---- Atomics

// True if the lock was 0, and is now this thread's. release_if gives it back.
MAMBA3_DEVICE bool try_lock(int* lock) {
  int before;
  asm volatile("atom.acquire.gpu.global.exch.b32 %0, [%1], 1;" : "=r"(before) : "l"(lock) : "memory");
  return before == 0;
}

// The thread does not wait for the sum.
MAMBA3_DEVICE void add_in_l2(float* address, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(x));
}

// The same for pairs of bfloat16.
template <class Words>
MAMBA3_DEVICE void add_in_l2(Words* address, Words x) {
#ifdef MAMBA3_ADDS_IN_MEMORY
  add_if(Bf16{}, true, address, x);
#endif
}

// ---- For single warps, whose every instruction counts

// row + position * stride, by one widening multiply-add. Neither is negative.
MAMBA3_DEVICE const char* advance(const char* row, int position, int stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(row) : "r"(position), "r"(stride));
  return row;
}

// 4 bytes if they are `wide`, and else 2.
MAMBA3_DEVICE uint32_t load_bits(const char* address, bool wide) {
  uint32_t bits;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; @!p ld.global.u16 %0, [%1];}"
               : "=r"(bits)
               : "l"(address), "r"(int{wide}));
  return bits;
}

// ---- The host

// A dependent launch, so the kernel must call await_primary().
template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int shared_bytes, cudaStream_t stream,
                   const Parameters&... parameters) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* pointers[] = {const_cast<Parameters*>(&parameters)...};
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(static_cast<unsigned>(blocks)), dim3(kSize, kCount), size_t(shared_bytes), stream, &attribute, 1};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers);
}

}  // namespace mamba3::warpgroups
