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
  const auto offset = [&](int i) {
    return static_cast<int>(min(max(read(s.cu_seqlens, i), int64_t{0}), int64_t{s.S}));
  };
  const int first = offset(sequence), next = offset(sequence + 1);
  if (sequence + 1 < s.sequences) end = next;
  return {0, first, min(max(next - first, 0), s.longest)};
}

// With one slot a sequence, its mark forgets the rejected tokens. With J slots, the page is in the first, and slot j
// has the mark after token j of the last draft.
MAMBA3_DEVICE Mark settled(Mark first, const DelayedStep& s, int sequence, int head) {
  if (!s.num_accepted.data) return bounded(first, s.pool);
  const int accepted = min(max(read(s.num_accepted, sequence), int64_t{0}), int64_t{kLongestDraft});
  if (s.J) {
    const int64_t chosen = slot_of(s.slots, sequence, min(max(accepted, 1), s.J) - 1);
    return bounded(chosen == kPadding ? first : mark_of(s.pool, chosen, head), s.pool);
  }
  Mark mark = bounded(first, s.pool);
  mark.count -= max(mark.drafted - accepted, 0);
  return mark;
}

// By one warp, of which a lane takes a slot.
MAMBA3_DEVICE void store_marks(const DelayedStep& s, int sequence, int head, const Mark& mark, int T) {
  const int j = lane();
  const int64_t slot = j < (s.J ? T : 1) ? slot_of(s.slots, sequence, j) : kPadding;
  if (slot != kPadding)
    mark_of(s.pool, slot, head) = {mark.start, mark.count + (s.J ? j + 1 : T), s.J ? 0 : T, mark.writes};
}

MAMBA3_DEVICE void prefetch(const void* first, int bytes) {
#pragma unroll 1
  for (int at = kLine * ring_thread(); at < bytes; at += kLine * kRingThreads) {
    prefetch_to_l2_if(true, static_cast<const char*>(first) + at);
  }
}

// Folds all entries but the last into the state. That one stays, since its weight depends on its successor.
template <class F>
MAMBA3_DEVICE void write_state(const Ring<F>& ring, int head, Mark& mark) {
  const uint32_t key = scramble(scramble(scramble(ring.pool.seed) + mark.writes) + head);
  if (ring.pool.lossless && F::kNarrow) prefetch(ring.stored_lower(), 2 * ring.P * ring.N);
  ring.fold(mark, mark.count - 2, true, [&](int tile, int column, const StateFragment& S) {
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

// A small batch waits on latency, so it asks for the whole ring before it knows the mark, and before the kernel ahead
// has ended. The slot may still change, which would only waste the request.
constexpr unsigned kFewBlocks = 512;

template <class F>
MAMBA3_DEVICE void prefetch_page(const DelayedStep& s, const StepLayout& layout, int sequence, int head) {
  const int64_t slot = slot_of(s.slots, sequence);
  if (slot == kPadding) return;
  const Ring<F> ring(s.pool, layout, slot, head);
  prefetch_to_l2_if(threadIdx.x == 0, &mark_of(s.pool, slot, head));
  prefetch(ring.page, 2 * ring.P * ring.N), prefetch(ring.stored_key(0, 0), layout.page.mimo_v - layout.page.keys);
}

// For the blocks that start when this one ends, or soon after.
MAMBA3_DEVICE void prefetch_marks(const DelayedStep& s, int sequence) {
  const int64_t slot = sequence < s.sequences ? slot_of(s.slots, sequence) : kPadding;
#pragma unroll 1
  for (int head = ring_thread(); slot != kPadding && head < s.pool.H; head += kRingThreads) {
    prefetch_to_l2_if(true, &mark_of(s.pool, slot, head));
  }
}

// By one warp, for a block that starts soon. That block then waits for memory only for its ring.
template <class F>
MAMBA3_DEVICE void prefetch_upper(const DelayedStep& s, const StepLayout& layout, int sequence, int head) {
  const int64_t slot = sequence < s.sequences ? slot_of(s.slots, sequence) : kPadding;
  if (slot == kPadding) return;
  const Ring<F> ring(s.pool, layout, slot, head);
#pragma unroll 1
  for (int at = kLine * lane(); at < 2 * ring.P * ring.N; at += kLine * 32) prefetch_to_l2_if(true, ring.page + at);
}

// The blocks an SM are as many as shared memory or the registers allow.
template <class F>
__global__ void __launch_bounds__(kRingThreads, F::kUsual ? (F::kMimo ? 6 : 7) : 4)
    delayed_step_kernel(const __grid_constant__ DelayedStep s, const __grid_constant__ StepLayout layout) {
  if (s.early) start_dependents();
  const int sequence = layout.by_heads(blockIdx.x), head = blockIdx.x - sequence * s.pool.H;
  if (!s.early) {
    if (gridDim.x <= kFewBlocks) prefetch_page<F>(s, layout, sequence, head);
    await_primary();
  }
  const int64_t slot = slot_of(s.slots, sequence);
  int end;
  Span span = find_span(s, sequence, end);
  if (slot == kPadding) span.T = 0;
  if (MAMBA3_SELDOM(span.first + span.T < end || span.T == 0)) {
    await_primary();
#pragma unroll 1
    for (int t = span.first + span.T + warp(); t < end; t += kRingWarps) {
      const int64_t first = ((int64_t{span.batch} * s.S + t) * s.pool.H + head) * s.pool.P;
#pragma unroll 1
      for (int p = lane(); p < s.pool.P; p += 32) write_at(s.y, s.y_dtype, first + p, 0);
    }
    if (slot == kPadding) return;
  }

  const Ring<F> ring(s.pool, layout, slot, head);
  // Loads return in order, so the mark, on which the ring's depend, goes first.
  const Mark first = mark_of(s.pool, slot, head);
  ring.fetch_upper();
  if (!F::kNarrow && s.pool.lossless) prefetch(ring.stored_lower(), 2 * ring.P * ring.N);
  Tokens<F>{s, layout, ring, head, span}.fetch_parameters();
  if (head == 0) prefetch_marks(s, sequence + layout.marks_ahead);
  Mark mark = settled(first, s, sequence, head);
  if (MAMBA3_SELDOM(span.T == 0)) {
    await_copies();
    __syncthreads();  // ends the reads of the mark
    if (ring_warp() == 0) store_marks(s, sequence, head, mark, 0);
    return;
  }
  if (MAMBA3_SELDOM(mark.count + span.T > s.pool.window + 1)) {
    write_state(ring, head, mark);
    span = find_span(s, opaque(sequence), end);  // again, since the fold leaves it no registers
  }
  const Tokens<F> tokens{s, layout, ring, head, span};
  // Nothing waits for a load from here until the tokens' are under way too.
  ring.fetch_entries(mark);
  tokens.fetch_earlier(mark);
  const auto parameters = tokens.load_key_parameters(ring_warp() & (ring.ranks - 1));
  const Outputs<F> outputs{tokens, mark.count};
  outputs.clear_scores();

  await_primary();
  tokens.fetch_vectors(mark);
  tokens.prepare_scalars(mark);
  if (layout.pages_ahead && ring_warp() == kValueWarp)
    prefetch_upper<F>(s, layout, sequence + layout.pages_ahead, head);
  await_copies();
  __syncthreads();  // publishes all that was fetched, the weights and the rotations, and ends the reads of the mark
  tokens.prepare_vectors(mark, parameters);
  __syncthreads();  // publishes the queries and the new keys
  if (!s.early) start_dependents();
  outputs.find_scores();
  __syncthreads();  // publishes the scores
  outputs.write();
  if (ring_warp() == 0) store_marks(s, sequence, head, mark, span.T);
}

template <class F>
cudaError_t launch_step(const DelayedStep& s, cudaStream_t stream) {
  int device, l2_bytes;
  cudaError_t error = allow_shared<delayed_step_kernel<F>, kMostRingBytes>();
  if (error == cudaSuccess) error = cudaGetDevice(&device);
  if (error == cudaSuccess) error = cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, device);
  if (error != cudaSuccess) return error;
  const StepLayout layout(s, l2_bytes);
  return launch_dependent<delayed_step_kernel<F>>(int64_t{s.sequences} * s.pool.H, kRingThreads, layout.bytes, stream,
                                                  s, layout);
}

// Whether a bfloat16 pool's call is one of SISO, of Mamba-2 or of MIMO with R = 4, as the layers make them: with the
// usual sizes, aligned vectors, one D a head, bfloat16 norms, and the other parameters in one dtype.
bool is_usual(const DelayedStep& s, Dtype parameters) {
  const auto aligned = [](const void* data, auto... strides) {
    return (reinterpret_cast<intptr_t>(data) | ... | strides) % 16 == 0;
  };
  const auto fits = [&](Dtype dtype, auto... t) { return ((!t.data || (t.dtype == dtype && aligned(t.data))) && ...); };
  const auto in_rows = [&](auto... t) { return (aligned(t.data, t.batch, t.head, t.token, t.rank) && ...); };
  const int mimo = !!s.mimo_v.data + !!s.mimo_o.data + !!s.mimo_z.data;
  return s.pool.P == 64 && s.pool.N == 128 && ((s.pool.R == 1 && mimo == 0) || (s.pool.R == 4 && mimo == 3)) &&
         in_rows(s.q, s.k, s.v, s.z) && !s.D.data &&
         fits(parameters, s.biases[0], s.biases[1], s.mimo_v, s.mimo_o, s.mimo_z) &&
         fits(Dtype::Bfloat16, s.key_weights[0], s.key_weights[1]);
}

template <Dtype Parameters>
cudaError_t launch_usual(const DelayedStep& s, cudaStream_t stream) {
  return (s.pool.R == 1 ? launch_step<Usual<1, Parameters>> : launch_step<Usual<4, Parameters>>)(s, stream);
}

}  // namespace

cudaError_t delayed_step(const DelayedStep& s, cudaStream_t stream) {
  if (s.pool.dtype != Dtype::Bfloat16) {
    return (s.pool.P == 64 && s.pool.N == 128 ? launch_step<General<false, 64, 128>>
                                              : launch_step<General<false>>)(s, stream);
  }
  if (is_usual(s, Dtype::Float32)) return launch_usual<Dtype::Float32>(s, stream);
  if (is_usual(s, Dtype::Bfloat16)) return launch_usual<Dtype::Bfloat16>(s, stream);
  return launch_step<General<true>>(s, stream);
}

}  // namespace mamba3
