// The scan's operators.
#pragma once

#include "device.h"
#include "realign.h"
#include "scan.h"
#include "scan_checks.h"

#define MAMBA3_CALL             \
  MAMBA3_OPERANDS("Tensor", "") \
  ", Tensor? cu_seqlens, Tensor? seq_idx, bool interleaved, float norm_eps, bool by_rank, bool batch_invariant, "

namespace mamba3 {

// What all start with.
class ScanCall {
 public:
  BoxedCall& call;
  const OperandTensors inputs{call};
  const Shape shape = take_shape();

  explicit ScanCall(BoxedCall& call) : call(call) {}

  State view(const StateTensors& t) {
    return {call.values(t.angle), call.floats(t.ssm), call.values(t.k), call.values(t.v)};
  }

  Operands view(const OperandTensors& t) { return view(t, &t == &inputs ? input_alignment() : value_alignment()); }

  // v and z are copied only if the forward pass cannot read them where they are.
  Operands forward_inputs(const Rows& y) {
    if (!can_realign(inputs.v, code_of(*inputs.v))) return view(inputs);
    Operands in = view(inputs, kElement);
    if (is_aligned(in.v) && is_aligned(in.z)) return in;
    if (reads_unaligned_values(shape, in, y, device_.index)) return in;
    in.v = aligned(inputs.v, in.v, input_alignment()), in.z = aligned(inputs.z, in.z, input_alignment());
    return in;
  }

  // `alignment` is that of v and z.
  Operands view(const OperandTensors& t, int alignment) {
    const int32_t dtype = code_of(*t.v);
    return {rows(t.q, dtype, kKeyAlignment),
            rows(t.k, dtype, kKeyAlignment),
            rows(t.v, dtype, alignment),
            rows(t.z, dtype, alignment),
            call.values(t.angles),
            call.values(t.adt),
            call.values(t.dt),
            call.values(t.trap),
            call.values(t.q_bias),
            call.values(t.k_bias),
            call.values(t.mimo_v),
            call.values(t.mimo_o),
            call.values(t.mimo_z),
            call.values(t.D),
            call.values(t.norm_weight),
            view(t.state)};
  }

  Rows output(const Tensor* y) { return call.rows(y, code_of(*inputs.v), value_alignment()); }

  Rows upstream(const Tensor* dy) {
    return shape.by_rank && !wide() ? call.rows(dy, kBfloat16, value_alignment())
                                    : rows(dy, code_of(*inputs.v), input_alignment());
  }

  void* checkpoints(const Tensor* t) const {
    if (!t) return nullptr;
    const auto [interval, bytes] = checkpoint_layout(wide(), shape.R, shape.P, shape.N);
    const int64_t intervals = (shape.B * shape.S + interval - 1) / interval;
    STD_TORCH_CHECK(t->is_contiguous() && t->numel() == intervals * shape.H * bytes &&
                        reinterpret_cast<uintptr_t>(t->data_ptr()) % 16 == 0,
                    "mamba3: the checkpoints do not belong to this call");
    return t->data_ptr();
  }

  Queue queue() {
    const auto allocate = [](void* context, size_t bytes) {
      const ScanCall& scan = *static_cast<ScanCall*>(context);
      void* piece = scan.call.workspace.take_last(bytes, *scan.inputs.v);
      return scan.call.workspace.suffices() ? piece : nullptr;
    };
    return {device_.index, device_.stream(), allocate, this};
  }

  bool taken() const { return shape.B > 0; }

 private:
  static bool can_realign(const Tensor* t, int32_t dtype) {
    return t && dtype != kFloat32 && t->sizes().back() % 8 == 0;
  }

  // As call.rows, with a faster copy for 16-bit rows.
  Rows rows(const Tensor* t, int32_t dtype, int alignment) {
    return aligned(t, call.rows(t, dtype, can_realign(t, dtype) ? kElement : alignment), alignment);
  }

  // `given`, or a copy of it.
  Rows aligned(const Tensor* t, const Rows& given, int alignment) {
    if (is_aligned(given, alignment)) return given;
    const auto sizes = t->sizes();
    const int ranks = sizes.size() == 5 ? narrow(sizes[2]) : 1, heads = narrow(sizes[sizes.size() - 2]),
              width = narrow(sizes.back());
    const int64_t head = 2 * width, rank = heads * head, token = ranks * rank;
    STD_TORCH_CHECK(token < kMaxStride, "mamba3: one token's row is too wide for the CUDA kernels");
    char* const target = call.workspace.take<char>(2 * t->numel());
    launch_beside(call, *t, realign, Realign{given, target, shape.B, shape.S, ranks, heads, width});
    return {target, shape.S * token, head, static_cast<uint32_t>(token), static_cast<uint32_t>(rank)};
  }

  static constexpr int kKeyAlignment = 16, kElement = 2;  // bytes

  bool wide() const { return shape.dtype == Dtype::Float32; }
  int value_alignment() const { return wide() ? 16 : 8; }
  // Hopper's bulk copies need 16 bytes. Copying an input to get them keeps the results' bits the same for every layout.
  int input_alignment() const { return shape.dtype == Dtype::Bfloat16 && shape.P % 8 == 0 ? 16 : value_alignment(); }

  // All zeros if the kernels do not take the call.
  Shape take_shape() {
    const Tensor *cu_seqlens = call.maybe_tensor(), *seq_idx = call.maybe_tensor();
    Shape s{};
    s.interleaved = call.scalar<bool>(), s.norm_eps = static_cast<float>(call.scalar<double>());
    s.by_rank = call.scalar<bool>(), s.batch_invariant = call.scalar<bool>();
    if (!kernels_take(inputs, cu_seqlens, seq_idx)) return {};
    const auto q = inputs.q->sizes(), v = inputs.v->sizes();
    s.B = narrow(q[0]), s.S = narrow(q[1]), s.R = narrow(q[2]), s.G = narrow(q[3]), s.N = narrow(q[4]);
    s.H = narrow(v[2]), s.P = narrow(v[3]), s.mamba2 = inputs.mamba2();
    s.Na = s.mamba2 ? 0 : narrow(inputs.angles->size(3));
    s.sequences = cu_seqlens ? narrow(cu_seqlens->size(0) - 1) : s.B;
    s.dtype = dtype_of(code_of(*inputs.v));
    s.cu_seqlens = call.integers(cu_seqlens), s.seq_idx = call.integers(seq_idx);
    return s;
  }

  const OnDevice device_{*inputs.v};
};

// For Python, which allocates the checkpoints and must give their size for a symbolic number of tokens.
constexpr char kCheckpointLayout[] = "checkpoint_layout(bool wide, int R, int P, int N) -> (int interval, int bytes)";

inline void boxed_checkpoint_layout(StableIValue* stack, uint64_t, uint64_t) {
  const auto size = [&](int i) { return narrow(torch::stable::detail::to<int64_t>(stack[i])); };
  const auto [interval, bytes] =
      checkpoint_layout(torch::stable::detail::to<bool>(stack[0]), size(1), size(2), size(3));
  stack[0] = torch::stable::detail::from(int64_t{interval}), stack[1] = torch::stable::detail::from(int64_t{bytes});
}

// A default costs the host less than a None that is passed.
constexpr char kScanForward[] =
    MAMBA3_SCHEMA("scan_forward", MAMBA3_CALL
                  "Tensor! y, Tensor!? final_angle=None, Tensor!? final_ssm=None, Tensor!? final_k=None, "
                  "Tensor!? final_v=None, Tensor!? checkpoints=None");

inline bool run_forward(BoxedCall& call) {
  ScanCall scan(call);
  const Tensor* y = call.tensor();
  const StateTensors final(call);
  const Tensor* checkpoints = call.maybe_tensor();
  if (!scan.taken()) return false;
  const Rows result = scan.output(y);
  scan_forward(scan.shape, scan.forward_inputs(result), result, scan.view(final), scan.checkpoints(checkpoints),
               scan.queue());
  return true;
}

constexpr char kScanSummary[] =
    MAMBA3_SCHEMA("scan_summary", MAMBA3_CALL "Tensor? dy, " MAMBA3_STATE("Tensor!", "result_"));

inline void run_summary(BoxedCall& call) {
  ScanCall scan(call);
  const Tensor* dy = call.maybe_tensor();
  const StateTensors result(call);
  STD_TORCH_CHECK(scan.taken() && !scan.shape.mamba2 && !scan.shape.cu_seqlens.data,
                  "mamba3: the CUDA kernels do not summarise these tensors");
  scan_summary(scan.shape, scan.view(scan.inputs), scan.upstream(dy), scan.view(result), scan.queue());
}

constexpr char kScanBackward[] =
    MAMBA3_SCHEMA("scan_backward", MAMBA3_CALL "Tensor checkpoints, Tensor dy, " MAMBA3_STATE(
                                       "Tensor", "grad_final_") ", " MAMBA3_OPERANDS("Tensor!", "grad_"));

inline void run_backward(BoxedCall& call) {
  ScanCall scan(call);
  const Tensor *checkpoints = call.tensor(), *dy = call.tensor();
  const StateTensors dfinal(call);
  const OperandTensors gradients{call};
  STD_TORCH_CHECK(scan.taken(), "mamba3: the CUDA kernels do not take these tensors");
  scan_backward(scan.shape, scan.view(scan.inputs), scan.checkpoints(checkpoints), scan.upstream(dy), scan.view(dfinal),
                scan.view(gradients), scan.queue());
}

}  // namespace mamba3
