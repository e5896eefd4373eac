// Runs a grid one block at a time, with a fiber for each thread. A warp runs as far as it can before the next one
// starts, and blocks take their warps in turns from either end, so a missing barrier shows as a wrong result.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <cuda_runtime_api.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <memory>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

alignas(1024) unsigned char shared[228 * 1024];

void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "block %u, thread %u of row %u: %s\n", blockIdx.x, threadIdx.x, threadIdx.y, otherwise);
  std::abort();
}

namespace {

constexpr size_t kStackBytes = 128 * 1024;

struct Copy {
  unsigned char* target;
  const void* source;
  int bytes;
};

enum class Status { kReady, kAtExchange, kAwaiting, kAtBarrier, kDone };

struct Thread {
  std::unique_ptr<char[]> stack;
  jmp_buf resume;
  Status status;
  int exchanges;
  std::vector<Copy> copies;
};

Thread threads[1024];
Words exchanged[32][2][32];  // (warp, parity, lane)
jmp_buf scheduler;
const std::function<void()>* body;
int shared_size;
int current;      // the running thread, counted through the rows
bool progressed;  // a wait has ended

void pause(Status status) {
  Thread& self = threads[current];
  self.status = status;
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

void thread_main() {
  for (;;) {
    pause(Status::kDone);
    (*body)();
  }
}

void create(Thread& thread) {
  thread.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack.get(), 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(int index) {
  current = index, threadIdx = {index % blockDim.x, index / blockDim.x};
  if (!_setjmp(scheduler)) _longjmp(threads[index].resume, 1);
}

int count(int first, int end, Status status) {
  return std::count_if(threads + first, threads + end, [&](const Thread& t) { return t.status == status; });
}

void run_warp(int first) {
  for (int waiting = 32; waiting == 32;) {
    for (int i = first; i < first + 32; ++i) {
      if (threads[i].status != Status::kDone) resume(i);
    }
    waiting = count(first, first + 32, Status::kAtExchange);
    require(waiting % 32 == 0, "only part of a warp reached a warp-wide instruction");
  }
}

}  // namespace

void run_grid(int64_t blocks, int width, int shared_bytes, const std::function<void()>& kernel, int rows) {
  const int size = width * rows;
  require(blocks > 0 && size % 32 == 0 && size <= 1024, "bad launch");
  body = &kernel, blockDim.x = width, shared_size = shared_bytes;
  for (current = 0; current < size; ++current) {
    if (!threads[current].stack) create(threads[current]);
  }
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    std::memset(shared, 0xff, shared_bytes);
    for (int i = 0; i < size; ++i)
      threads[i].status = Status::kReady, threads[i].exchanges = 0, threads[i].copies.clear();
    for (int awaiting = 0; count(0, size, Status::kDone) < size; awaiting = count(0, size, Status::kAwaiting)) {
      progressed = !awaiting;
      for (int nth = 0; nth < size; nth += 32) {
        const int first = blockIdx.x % 2 ? size - 32 - nth : nth;
        if (!awaiting || threads[first].status == Status::kAwaiting) run_warp(first);
      }
      require(progressed, "every warp waits for another");
    }
  }
}

void await(const std::function<bool()>& ready) {
  while (!shuffle(int{current % 32 == 0 && ready()}, 0)) pause(Status::kAwaiting);
  progressed = true;
}

const Words* exchange(const uint32_t* given, int count) {
  Words* lanes = exchanged[current / 32][threads[current].exchanges++ % 2];
  std::copy_n(given, count, lanes[threadIdx.x % 32]);
  pause(Status::kAtExchange);
  return lanes;
}

unsigned char* shared_at(uint32_t address, int bytes) {
  require(address % bytes == 0 && int64_t{address} + bytes <= shared_size, "bad address in shared memory");
  return shared + address;
}

void start_copy(uint32_t target, const void* source, int bytes) {
  require(reinterpret_cast<uintptr_t>(source) % bytes == 0, "misaligned copy");
  std::memset(shared_at(target, bytes), 0xff, bytes);
  threads[current].copies.push_back({shared + target, source, bytes});
}

void finish_copies() {
  for (const Copy& copy : threads[current].copies) {
    copy.source ? std::memcpy(copy.target, copy.source, copy.bytes) : std::memset(copy.target, 0, copy.bytes);
  }
  threads[current].copies.clear();
}

}  // namespace emulator

void __syncthreads() { emulator::pause(emulator::Status::kAtBarrier); }
