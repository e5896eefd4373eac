// The forward and the backward pass: their workspace and the order of their stages.
#include <stdexcept>
#include <string>

#include "scan/schedule.h"

namespace mamba3 {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("mamba3: CUDA error: ") + cudaGetErrorString(error));
}

// The sweeps that the device runs at once, if each takes all the shared memory that it may.
int sweep_slots(int device) {
  int processors, shared_bytes;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device));
  return processors * std::clamp(shared_bytes / kSweepSharedBytes, 1, kSweepsPerSm);
}

// Hands out pieces of one allocation.
class Arena {
 public:
  // Runs `lay_out(arena)` twice: to learn the size, and to get the addresses. False if there is no memory.
  template <class LayOut>
  static bool allocate(const Queue& queue, LayOut lay_out) {
    Arena sizing(0);
    lay_out(sizing);
    void* const memory = queue.allocate(queue.context, sizing.next_);
    Arena arena(reinterpret_cast<uintptr_t>(memory));
    lay_out(arena);
    return memory;
  }

  template <class Element>
  void take(Element*& piece, int64_t count) {
    piece = count ? reinterpret_cast<Element*>(next_) : nullptr;
    next_ += (count * sizeof(Element) + 255) / 256 * 256;
  }

 private:
  explicit Arena(uintptr_t start) : next_(start) {}
  uintptr_t next_;
};

void take_tables(Arena& arena, Problem& p) {
  const int64_t heads = p.H, pairs = kBlockPairs * p.turned_blocks;
  arena.take(p.chunks, p.max_chunks);
  arena.take(p.offsets, p.packed ? p.max_sequences + 1 : 0);
  arena.take(p.first_chunk, p.max_sequences + 1);
  p.row_chunk = p.first_chunk;
  if (p.seq_idx.data) arena.take(p.row_chunk, p.sequences + 1);
  arena.take(p.stretch_chunk, p.stretches + 1);
  arena.take(p.weights, heads * p.tokens);
  arena.take(p.phases, heads * p.tokens * pairs);
  arena.take(p.bases, heads * p.max_chunks * pairs);
}

void take_carry(Arena& arena, const Problem& p, Carry& carry) {
  const int64_t slots = carry.cut.whole ? 0 : int64_t{carry.cut.segments} * p.units;
  arena.take(carry.links, slots);
  arena.take(carry.states, slots * unit_state_size(p));
}

// Each rank's Y, as (B, S, H, R, P) in bfloat16.
void take_ranks(Arena& arena, const Problem& p, Rows& Y) {
  const uint32_t rank = 2 * p.P, head = p.R * rank, token = p.H * head;
  Y = {nullptr, int64_t{p.S} * token, head, token, rank};
  arena.take(Y.data, p.B * Y.batch);
}

// For the sweeps' bulk copies. The driver wants a current context for this, so it comes after a launch.
void describe_keys(Problem& p, int device) {
  int major;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  if (major != 9) return;
  const int sizes[] = {p.N, p.S, p.R, p.G, p.B}, box[] = {2 * kBlockPairs, p.chunk_tokens, p.ranks, 1, 1};
  check(encode_tensor_map(p.key_maps[0], p.in.q, sizes, box));
  check(encode_tensor_map(p.key_maps[1], p.in.k, sizes, box));
}

void run_tables(const Problem& p, const State& final, const Tail& tail, cudaStream_t stream) {
  if (p.packed) check(plan_packed(p, tail, stream));
  check(build_tables(p, final, stream));
}

void run_carry(const Problem& p, const CarrySweep& sweep, bool reverse, cudaStream_t stream) {
  if (sweep.carry.cut.whole) return;
  check(sweep_carry(p, sweep, reverse, stream));
  if (handing_segments(sweep.carry.cut) > 1) check(join_carry(p, sweep.carry, reverse, stream));
}

void run_outputs(const Problem& p, const OutputSweep& sweep, cudaStream_t stream) {
  run_carry(p, {sweep.carry}, false, stream);
  check(sweep_outputs(p, sweep, stream));
}

// Returns each rank's dY. Y is found again, not kept from the forward pass, where it would be R times the size of y.
Rows run_norm(const Problem& p, OutputSweep outputs, NormGradients norm, cudaStream_t stream) {
  outputs.block_floats = true;
  run_outputs(p, outputs, stream);
  norm.Y = outputs.y;
  check(normalize_backward(p, norm, stream));
  return norm.Y;
}

class Backward {
 public:
  Backward(const Shape& shape, const Operands& in, const void* checkpoints, const Rows& dy, const State& dfinal,
           const Operands& grad, const Queue& queue)
      : p(size_problem(shape)), grad(grad), device(queue.device), stream(queue.stream), normed(in.norm_weight.data) {
    p.in = in;
    const int slots = sweep_slots(queue.device);
    const BackwardPlan plan = plan_backward(p, slots);
    sweep.slicing = plan.slicing, sweep.carry.cut = plan.cut;
    sweep.checkpoints = static_cast<const uint4*>(checkpoints);
    sweep.upstream = {dy, normed || p.by_rank, dfinal.ssm};
    outputs = {{cut_forward(p, slots)}, {}, true};
    norm = {{}, dy, grad.z, norm_parts(p, slots)};
    states = {dfinal, grad.initial, nullptr, grad.k, grad.v};
  }

  void run(const Queue& queue) {
    if (!Arena::allocate(queue, [this](Arena& arena) { lay_out(arena); })) return;
    run_tables(p, {}, {{}, nullptr, grad}, stream);
    describe_keys(p, device);
    if (normed) sweep.upstream.dy = run_norm(p, outputs, norm, stream);
    run_queries();
    run_keys();
    if (states.ends) check(state_gradients(p, states, stream));
    const TokenGradients tokens{sweep.sums, states.ends, grad.angles, grad.adt, grad.dt, grad.trap};
    check(p.mamba2 ? decay_gradients(p, tokens, stream) : token_gradients(p, tokens, stream));
    check(sum_parameters({{q_bias, k_bias, mimo_v, mimo_o, mimo_z, D, norm_weight}}, stream));
  }

 private:
  void lay_out(Arena& arena) {
    take_tables(arena, p);
    take_carry(arena, p, sweep.carry);
    const int64_t unit_tokens = int64_t{p.units} * p.tokens;
    arena.take(p.mamba2 ? sweep.sums.mamba2.read : sweep.sums.level, unit_tokens);
    arena.take(p.mamba2 ? sweep.sums.mamba2.write : sweep.sums.later, unit_tokens);
    arena.take(p.mamba2 ? sweep.sums.mamba2.dt : sweep.sums.self, unit_tokens);
    arena.take(sweep.sums.turn, unit_tokens * kBlockPairs * p.turned_blocks);
    arena.take(sweep.sums.crossings, int64_t{p.stretches} * p.units * kSweepWarps);
    arena.take(sweep.dkeys, int64_t{p.G} * sweep.slicing.per_group * kSweepWarps * plane_size(p));
    if (normed) {
      take_carry(arena, p, outputs.carry);
      take_ranks(arena, p, outputs.y);
    }

    const State& dfinal = states.dfinal;
    const bool has_ends = grad.initial.ssm || dfinal.angle.data || dfinal.ssm || dfinal.k.data || dfinal.v.data;
    const int64_t slots = int64_t{p.sequences} * p.H;
    arena.take(states.ends, has_ends ? slots : 0);
    arena.take(final_ssm, dfinal.ssm && !p.mamba2 ? slots * p.P * p.N : 0);
    states.final_ssm = final_ssm;

    // The states' shares of k_bias and mimo_v follow the sweeps' as further parts.
    const int segments = sweep.carry.cut.segments, unit_parts = segments * p.head_units;
    const int gate_parts = normed ? norm.parts : segments, keys = p.H * p.R * p.N, values = p.H * p.R * p.P;
    const auto take = [&](const Values& result, int parts, int size) {
      Partials partials{nullptr, parts, size, result.data, result.dtype};
      arena.take(partials.data, result.data ? int64_t{parts} * size : 0);
      return partials;
    };
    q_bias = take(grad.q_bias, unit_parts, keys);
    k_bias = take(grad.k_bias, unit_parts + (dfinal.k.data ? p.sequences : 0), keys);
    mimo_v = take(grad.mimo_v, segments + (grad.initial.ssm ? p.sequences : 0), values);
    mimo_o = take(grad.mimo_o, gate_parts, values);
    mimo_z = take(grad.mimo_z, gate_parts, values);
    D = p.mamba2 ? take(grad.D, segments, values) : take(grad.D, unit_parts * kSweepWarps, p.H);
    norm_weight = take(grad.norm_weight, gate_parts, p.H * p.P);
    norm.mimo_o = mimo_o.data, norm.mimo_z = mimo_z.data, norm.norm_weight = norm_weight.data;
    states.k_bias = dfinal.k.data && k_bias.data ? k_bias.data + int64_t{unit_parts} * keys : nullptr;
    states.mimo_v = grad.initial.ssm && mimo_v.data ? mimo_v.data + int64_t{segments} * values : nullptr;
  }

  void run_queries() {
    GradientSweep queries = sweep;
    queries.dvalue = grad.z, queries.ssm = final_ssm, queries.bias = q_bias.data;
    if (!normed) queries.mimo = mimo_o.data, queries.mimo_z = mimo_z.data;
    check(sweep_gradients(p, queries, false, stream));
    check(sum_slices(p, sweep.dkeys, sweep.slicing, grad.q, stream));
  }

  void run_keys() {
    GradientSweep keys = sweep;
    keys.dvalue = grad.v, keys.ssm = grad.initial.ssm, keys.bias = k_bias.data;
    keys.mimo = mimo_v.data, keys.D = D.data;
    run_carry(p, {sweep.carry, sweep.upstream}, true, stream);
    check(sweep_gradients(p, keys, true, stream));
    check(sum_slices(p, sweep.dkeys, sweep.slicing, grad.k, stream));
  }

  Problem p;
  const Operands& grad;
  const int device;
  const cudaStream_t stream;
  const bool normed;
  GradientSweep sweep{};
  OutputSweep outputs{};
  NormGradients norm{};
  StateGradients states{};
  float* final_ssm = nullptr;
  Partials q_bias, k_bias, mimo_v, mimo_o, mimo_z, D, norm_weight;
};

}  // namespace

size_t checkpoint_bytes(const Shape& shape) {
  const Problem p = size_problem(shape);
  return sizeof(uint16_t) * p.stretches * p.units * unit_state_size(p);
}

void scan_forward(const Shape& shape, const Operands& in, const Rows& y, const State& final, void* checkpoints,
                  const Queue& queue) {
  Problem p = size_problem(shape);
  p.in = in;
  const int slots = sweep_slots(queue.device);
  const bool normed = in.norm_weight.data;
  OutputSweep sweep{{cut_forward(p, slots)}, y, normed || p.by_rank, final.ssm, static_cast<uint4*>(checkpoints)};
  const bool allocated = Arena::allocate(queue, [&](Arena& arena) {
    take_tables(arena, p);
    take_carry(arena, p, sweep.carry);
    if (normed) take_ranks(arena, p, sweep.y);
  });
  if (!allocated) return;

  run_tables(p, final, {y, sweep.checkpoints}, queue.stream);
  describe_keys(p, queue.device);
  run_outputs(p, sweep, queue.stream);
  if (normed) check(normalize(p, sweep.y, y, norm_parts(p, slots), queue.stream));
}

void scan_summary(const Shape& shape, const Operands& in, const Rows& dy, const State& result, const Queue& queue) {
  Problem p = size_problem(shape);
  p.in = in;
  const int slots = sweep_slots(queue.device);
  const bool reverse = dy.data, normed = reverse && in.norm_weight.data;
  CarrySweep sweep{{cut_summary(p, slots)}, {dy, normed}};
  OutputSweep outputs{{cut_forward(p, slots)}, {}, true};
  NormGradients norm{{}, dy, {}, norm_parts(p, slots)};
  const bool allocated = Arena::allocate(queue, [&](Arena& arena) {
    take_tables(arena, p);
    take_carry(arena, p, sweep.carry);
    if (!normed) return;
    take_carry(arena, p, outputs.carry);
    take_ranks(arena, p, outputs.y);
    arena.take(norm.norm_weight, int64_t{norm.parts} * p.H * p.P);
  });
  if (!allocated) return;

  run_tables(p, reverse ? State{} : result, {}, queue.stream);
  describe_keys(p, queue.device);
  if (normed) sweep.upstream.dy = run_norm(p, outputs, norm, queue.stream);
  run_carry(p, sweep, reverse, queue.stream);
  check(export_carry(p, sweep.carry, reverse, result.ssm, queue.stream));
}

void scan_backward(const Shape& shape, const Operands& in, const void* checkpoints, const Rows& dy, const State& dfinal,
                   const Operands& grad, const Queue& queue) {
  Backward(shape, in, checkpoints, dy, dfinal, grad, queue).run(queue);
}

}  // namespace mamba3
