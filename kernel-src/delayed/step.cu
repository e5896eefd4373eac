// A thread block takes one head of one sequence: it settles the last draft, writes the state if the ring has no room
// for the new tokens, appends them, and finds their y.
#include "delayed/outputs.cuh"
#include "device/dependent_launch.cuh"
#include "device/launch.cuh"
#include "pools/slots.cuh"

namespace mamba3 {
namespace {

// The tokens to step, and where the tokens end whose y this block writes. The last sequence has the row's padding.
MAMBA3_DEVICE Span find_span(const DelayedStep& s, int sequence, int& end) {
  end = s.S;
  if (!s.cu_seqlens.data) return {sequence, 0, s.S};
  const auto bounded = [&](int i) {
    return static_cast<int>(min(max(read(s.cu_seqlens, i), int64_t{0}), int64_t{s.S}));
  };
  const int first = bounded(sequence), next = bounded(sequence + 1);
  if (sequence + 1 < s.sequences) end = next;
  return {0, first, min(max(next - first, 0), s.longest)};
}

// With one slot a sequence, its mark forgets the rejected tokens. With J slots, the page is in the first, and slot j
// has the mark after token j of the last draft.
MAMBA3_DEVICE Mark accepted_mark(const DelayedStep& s, int sequence, int64_t slot, int head) {
  if (!s.num_accepted.data) return load_mark(s.pool, slot, head);
  const int accepted = min(max(read(s.num_accepted, sequence), int64_t{0}), int64_t{kLongestDraft});
  if (s.J) {
    const int64_t chosen = slot_of(s.slots, sequence, min(max(accepted, 1), s.J) - 1);
    return load_mark(s.pool, chosen == kPadding ? slot : chosen, head);
  }
  Mark mark = load_mark(s.pool, slot, head);
  mark.count -= max(mark.drafted - accepted, 0);
  return mark;
}

MAMBA3_DEVICE void store_marks(const DelayedStep& s, int sequence, int64_t slot, int head, const Mark& mark, int T) {
  const int j = threadIdx.x - 32;  // the second warp has the least to do
  if (!s.J && j == 0) mark_of(s.pool, slot, head) = {mark.start, mark.count + T, T, mark.writes};
  if (!s.J || j < 0 || j >= T) return;
  const int64_t chosen = slot_of(s.slots, sequence, j);
  if (chosen != kPadding) mark_of(s.pool, chosen, head) = {mark.start, mark.count + j + 1, 0, mark.writes};
}

// Folds all entries but the last into the state. That one stays, since its weight depends on its successor.
template <class F>
MAMBA3_DEVICE void write_state(const Ring<F>& ring, int head, Mark& mark) {
  constexpr int kLine = 128;  // bytes
  for (int at = kLine * threadIdx.x; at < 2 * ring.P * ring.N; at += kLine * kRingThreads) {
    prefetch_to_l2_if(ring.pool.lossless, reinterpret_cast<const char*>(ring.stored_lower()) + at);
  }
  const Weights weights = weights_after(mark.count - 2, true, ring.fetch_entries(mark));
  const uint32_t key = scramble(scramble(scramble(ring.pool.seed) + mark.writes) + head);
  await_copies();
  __syncthreads();  // publishes the upper plane, mimo_v and the entries
  ring.fold(mark.count - 1, weights, [&](int tile, int column, const StateFragment& S) {
    const int i = ring.fragment(tile, column);
    if (ring.pool.lossless) {
      ring.upper()[i] = ring.stored_upper()[i] = S.nearest_upper(), store_if(true, ring.stored_lower() + i, S.lower());
    } else {
      ring.upper()[i] = ring.stored_upper()[i] = S.upper([&](int word) { return scramble(key + 4 * i + word); });
    }
  });
  __syncthreads();  // ends the reads of the entries
  mark = {ring.position(mark, mark.count - 1), 1, 0, static_cast<int>(mark.writes + 1u)};
}

// Shared memory allows six blocks an SM at the usual sizes.
template <class F>
__global__ void __launch_bounds__(kRingThreads, F::kP        ? 6
                                                : F::kNarrow ? 4
                                                             : 3)
    delayed_step_kernel(const __grid_constant__ DelayedStep s, const __grid_constant__ StepLayout layout) {
  start_dependents();
  if (!s.early) await_primary();
  const int sequence = blockIdx.x / s.pool.H, head = blockIdx.x % s.pool.H;
  const int64_t slot = slot_of(s.slots, sequence);
  int end;
  Span span = find_span(s, sequence, end);
  if (slot == kPadding) span.T = 0;
  if (MAMBA3_SELDOM(span.first + span.T < end)) {
    await_primary();
    for (int t = span.first + span.T + warp(); t < end; t += kRingWarps) {
      for (int p = lane(); p < s.pool.P; p += 32) write(0, s.y, span.batch, t, head, p);
    }
  }
  if (slot == kPadding) return await_primary();

  const Ring<F> ring(s.pool, layout, slot, head);
  const Tokens<F> tokens{s, layout, ring, head, span};
  Mark mark = accepted_mark(s, sequence, slot, head);
  if (MAMBA3_SELDOM(span.T == 0)) {
    await_primary();
    __syncthreads();  // ends the reads of the mark
    return store_marks(s, sequence, slot, head, mark, 0);
  }
  ring.fetch_upper();
  tokens.fetch_rank_parameters();
  if (mark.count + span.T > s.pool.window + 1) write_state(ring, head, mark);
  const auto earlier = tokens.load_earlier(mark, ring.fetch_entries(mark));
  tokens.load_small_parameters();

  await_primary();
  tokens.fetch_vectors(mark.count);
  tokens.prepare_scalars(mark, earlier);
  await_copies();
  __syncthreads();  // publishes all that was fetched, the weights and the rotations, and ends the reads of the mark
  store_marks(s, sequence, slot, head, mark, span.T);
  tokens.prepare_vectors(mark);
  __syncthreads();  // publishes the queries and the new keys
  const Outputs<F> outputs{tokens, mark.count};
  outputs.find_scores();
  __syncthreads();  // publishes the scores
  outputs.write();
}

template <class F>
cudaError_t launch_step(const DelayedStep& s, cudaStream_t stream) {
  const cudaError_t error = allow_shared<delayed_step_kernel<F>, kMostRingBytes>();
  if (error != cudaSuccess) return error;
  const StepLayout layout(s);
  return launch_dependent<delayed_step_kernel<F>>(int64_t{s.sequences} * s.pool.H, kRingThreads, layout.bytes, stream,
                                                  s, layout);
}

}  // namespace

cudaError_t delayed_step(const DelayedStep& s, cudaStream_t stream) {
  const DelayedPool& pool = s.pool;
  if (pool.dtype != Dtype::Bfloat16) return launch_step<Form<false>>(s, stream);
  if (pool.P == 64 && pool.N == 128 && pool.R == 1) return launch_step<Form<true, 64, 128, 1>>(s, stream);
  if (pool.P == 64 && pool.N == 128 && pool.R == 4) return launch_step<Form<true, 64, 128, 4>>(s, stream);
  return launch_step<Form<true>>(s, stream);
}

}  // namespace mamba3
