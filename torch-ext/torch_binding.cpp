// Registers the compiled operators. They trust their arguments, which the Python package has checked,
// and write into contiguous results that the caller allocates.
#include <torch/csrc/stable/library.h>

#include "registration.h"

#ifdef CUDA_KERNEL

#include <torch/csrc/stable/accelerator.h>

#include "boxed_call.h"
#include "scan.h"
#include "step.h"

namespace mamba3 {
namespace {

constexpr int kKeyAlignment = 16, kValueAlignment = 8;

cudaStream_t current_stream(int device) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

int narrow(int64_t size) { return static_cast<int>(size); }

struct StateTensors {
  const Tensor *angle, *ssm, *k, *v;

  explicit StateTensors(BoxedCall& call)
      : angle(call.maybe_tensor()), ssm(call.maybe_tensor()), k(call.maybe_tensor()), v(call.maybe_tensor()) {}

  State view(BoxedCall& call) const { return {call.values(angle), call.floats(ssm), call.values(k), call.values(v)}; }
};

// The inputs or their gradients, in the order of MAMBA3_OPERANDS.
struct OperandTensors {
  BoxedCall& call;
  const Tensor *q = call.tensor(), *k = call.tensor(), *v = call.tensor();
  const Tensor *q_bias = call.tensor(), *k_bias = call.tensor();
  const Tensor *mimo_v = call.maybe_tensor(), *mimo_o = call.maybe_tensor();
  const Tensor *angles = call.tensor(), *adt = call.tensor(), *dt = call.tensor(), *trap = call.tensor();
  const Tensor *z = call.maybe_tensor(), *mimo_z = call.maybe_tensor();
  const Tensor *D = call.maybe_tensor(), *norm_weight = call.maybe_tensor();
  const StateTensors state{call};

  Operands view() const {
    const int32_t dtype = code_of(*v);
    return {call.rows(q, dtype, kKeyAlignment),
            call.rows(k, dtype, kKeyAlignment),
            call.rows(v, dtype, kValueAlignment),
            call.rows(z, dtype, kValueAlignment),
            call.values(angles),
            call.values(adt),
            call.values(dt),
            call.values(trap),
            call.values(q_bias),
            call.values(k_bias),
            call.values(mimo_v),
            call.values(mimo_o),
            call.values(mimo_z),
            call.values(D),
            call.values(norm_weight),
            state.view(call)};
  }
};

// What both of the scan's operators start with.
struct ScanCall {
  BoxedCall call;
  const OperandTensors inputs{call};
  const Tensor* cu_seqlens = call.maybe_tensor();
  const bool interleaved = call.scalar<bool>();
  const double norm_eps = call.scalar<double>();
  const torch::stable::accelerator::DeviceGuard guard{inputs.v->get_device_index()};

  ScanCall(StableIValue* stack, size_t count) : call(stack, count) {}

  Shape shape() const {
    const auto q = inputs.q->sizes(), v = inputs.v->sizes();
    Shape s{narrow(q[0]), narrow(q[1]), narrow(v[2]), narrow(q[3]),
            narrow(v[3]), narrow(q[4]), narrow(q[2]), narrow(inputs.angles->size(3))};
    s.sequences = cu_seqlens ? narrow(cu_seqlens->size(0) - 1) : s.B;
    s.dtype = dtype_of(code_of(*inputs.v));
    s.interleaved = interleaved;
    s.norm_eps = static_cast<float>(norm_eps);
    if (cu_seqlens) {
      s.cu_seqlens = cu_seqlens->data_ptr();
      s.cu_seqlens_stride = cu_seqlens->stride(0);
      s.cu_seqlens_wide = code_of(*cu_seqlens) == aoti_torch_dtype_int64();
    }
    return s;
  }

  Rows values(const Tensor* t) { return call.rows(t, code_of(*inputs.v), kValueAlignment); }

  void* checkpoints(const Tensor* t) const {
    if (!t) return nullptr;
    STD_TORCH_CHECK(t->is_contiguous() && static_cast<size_t>(t->numel()) == checkpoint_bytes(shape()) &&
                        reinterpret_cast<uintptr_t>(t->data_ptr()) % 16 == 0,
                    "mamba3: the checkpoints do not belong to this call");
    return t->data_ptr();
  }

  Queue queue() {
    const int device = inputs.v->get_device_index();
    const auto allocate = [](void* context, size_t bytes) {
      ScanCall& self = *static_cast<ScanCall*>(context);
      return self.call.hold(empty({static_cast<int64_t>(bytes)}, aoti_torch_dtype_uint8(), *self.inputs.v))->data_ptr();
    };
    return {device, current_stream(device), allocate, this};
  }
};

void boxed_forward(StableIValue* stack, uint64_t count, uint64_t) {
  ScanCall scan(stack, count);
  const Tensor* y = scan.call.tensor();
  const StateTensors final(scan.call);
  const Tensor* checkpoints = scan.call.maybe_tensor();
  scan_forward(scan.shape(), scan.inputs.view(), scan.values(y), final.view(scan.call), scan.checkpoints(checkpoints),
               scan.queue());
}

void boxed_backward(StableIValue* stack, uint64_t count, uint64_t) {
  ScanCall scan(stack, count);
  const Tensor *checkpoints = scan.call.tensor(), *dy = scan.call.tensor();
  const StateTensors dfinal(scan.call);
  const OperandTensors gradients{scan.call};
  scan_backward(scan.shape(), scan.inputs.view(), scan.checkpoints(checkpoints), scan.values(dy),
                dfinal.view(scan.call), gradients.view(), scan.queue());
}

void boxed_step(StableIValue* stack, uint64_t count, uint64_t) {
  BoxedCall call(stack, count);
  const OperandTensors in{call};
  const Tensor* indices = call.maybe_tensor();
  const bool interleaved = call.scalar<bool>();
  const auto norm_eps = static_cast<float>(call.scalar<double>());
  const Tensor* y = call.tensor();
  const int device = in.v->get_device_index();
  const torch::stable::accelerator::DeviceGuard guard{device};

  const auto q = in.q->sizes(), v = in.v->sizes();
  Step s{narrow(q[0]), narrow(v[1]), narrow(q[2]), narrow(v[2]), narrow(q[3]), narrow(q[1]), narrow(in.angles->size(2)),
         interleaved,  norm_eps};
  s.q = call.values(in.q), s.k = call.values(in.k), s.v = call.values(in.v), s.z = call.values(in.z);
  s.q_bias = call.values(in.q_bias), s.k_bias = call.values(in.k_bias), s.angles = call.values(in.angles);
  s.mimo_v = call.values(in.mimo_v), s.mimo_o = call.values(in.mimo_o), s.mimo_z = call.values(in.mimo_z);
  s.adt = call.values(in.adt), s.dt = call.values(in.dt), s.trap = call.values(in.trap);
  s.D = call.values(in.D), s.norm_weight = call.values(in.norm_weight), s.y = call.values(y);
  s.angle = call.values(in.state.angle), s.ssm = call.values(in.state.ssm);
  s.last_k = call.values(in.state.k), s.last_v = call.values(in.state.v);
  s.slots = in.state.ssm->size(0);
  if (indices) {
    s.indices = indices->data_ptr();
    s.indices_stride = indices->stride(0);
    s.indices_wide = code_of(*indices) == aoti_torch_dtype_int64();
  }
  const cudaError_t error = step(s, current_stream(device));
  STD_TORCH_CHECK(error == cudaSuccess, "mamba3: CUDA error: ", cudaGetErrorString(error));
}

}  // namespace
}  // namespace mamba3

// The schemas' lists of tensors: `type` is Tensor or Tensor!, and `prefix` starts each name.
#define MAMBA3_STATE(type, prefix) \
  type "? " prefix "angle, " type "? " prefix "ssm, " type "? " prefix "k, " type "? " prefix "v"
#define MAMBA3_TOKENS(type, prefix)                                                                                    \
  type " " prefix "q, " type " " prefix "k, " type " " prefix "v, " type " " prefix "q_bias, " type " " prefix         \
       "k_bias, " type "? " prefix "mimo_v, " type "? " prefix "mimo_o, " type " " prefix "angles, " type " " prefix   \
       "adt, " type " " prefix "dt, " type " " prefix "trap, " type "? " prefix "z, " type "? " prefix "mimo_z, " type \
       "? " prefix "D, " type "? " prefix "norm_weight, "
#define MAMBA3_OPERANDS(type, prefix) MAMBA3_TOKENS(type, prefix) MAMBA3_STATE(type, prefix "state_")
#define MAMBA3_CALL MAMBA3_OPERANDS("Tensor", "") ", Tensor? cu_seqlens, bool interleaved, float norm_eps, "

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("cuda_scan_forward(" MAMBA3_CALL
          "Tensor! y, " MAMBA3_STATE("Tensor!", "final_") ", Tensor!? checkpoints) -> ()");
  ops.def("cuda_scan_backward(" MAMBA3_CALL "Tensor checkpoints, Tensor dy, " MAMBA3_STATE(
      "Tensor", "grad_final_") ", " MAMBA3_OPERANDS("Tensor!", "grad_") ") -> ()");
  ops.def("cuda_step(" MAMBA3_TOKENS("Tensor", "") MAMBA3_STATE(
      "Tensor!", "state_") ", Tensor? state_indices, bool interleaved, float norm_eps, Tensor! y) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, ops) {
  ops.impl("cuda_scan_forward", &mamba3::boxed_forward);
  ops.impl("cuda_scan_backward", &mamba3::boxed_backward);
  ops.impl("cuda_step", &mamba3::boxed_step);
}

#endif  // CUDA_KERNEL

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
