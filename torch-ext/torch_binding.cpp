// Registers the compiled operators. They write into results that the caller allocates. Only the scan's
// and matvec check their inputs; the others trust the Python package to have done so.
#include <torch/csrc/stable/library.h>

#include "registration.h"

#ifdef CUDA_KERNEL

#include "binding/conv_ops.h"
#include "binding/delayed_ops.h"
#include "binding/fused_ops.h"
#include "binding/matvec_ops.h"
#include "binding/norm_ops.h"
#include "binding/pool_ops.h"
#include "binding/scan_ops.h"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  using namespace mamba3;
  for (const char* schema :
       {kScanForward, kScanSummary, kScanBackward, kStep, kUpdateState, kMoveStates, kClearPadding}) {
    ops.def(schema);
  }
  for (const char* schema : {kAddNorm, kAddNormBackward, kSwiglu, kSwigluBackward, kScanInputs, kScanInputsBackward,
                             kMamba2Steps, kMamba2StepsBackward, kCrossEntropy, kScale, kAddRows}) {
    ops.def(schema);
  }
  for (const char* schema : {kConvForward, kConvBackward, kConvUpdate, kNormForward, kNormBackward}) ops.def(schema);
  for (const char* schema : {kMatvec, kArgmax}) ops.def(schema);
  for (const char* schema : {kDelayedStep, kDelayedProjection, kMoveDelayed, kConvDraft}) ops.def(schema);
  ops.def(kCheckpointLayout);
}

// It takes no tensor, so no device chooses its kernel, and it is its own fake.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeImplicitAutograd, ops) {
  ops.impl("checkpoint_layout", &mamba3::boxed_checkpoint_layout);
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, Meta, ops) {
  ops.impl("checkpoint_layout", &mamba3::boxed_checkpoint_layout);
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, ops) {
  using namespace mamba3;
  ops.impl("cuda_scan_forward", &boxed<run_forward>);
  ops.impl("cuda_scan_summary", &boxed<run_summary>);
  ops.impl("cuda_scan_backward", &boxed<run_backward>);
  ops.impl("cuda_step", &boxed<run_step>);
  ops.impl("cuda_update_state", &boxed<run_update_state>);
  ops.impl("cuda_delayed_step", &boxed<run_delayed_step>);
  ops.impl("cuda_delayed_projection", &boxed<run_delayed_projection>);
  ops.impl("cuda_move_delayed", &boxed<run_move_delayed>);
  ops.impl("cuda_move_states", &boxed<run_move_states>);
  ops.impl("cuda_clear_padding", &boxed<run_clear_padding>);
  ops.impl("cuda_add_norm", &boxed<run_add_norm>);
  ops.impl("cuda_add_norm_backward", &boxed<run_add_norm_backward>);
  ops.impl("cuda_swiglu", &boxed<run_swiglu>);
  ops.impl("cuda_swiglu_backward", &boxed<run_swiglu_backward>);
  ops.impl("cuda_scan_inputs", &boxed<run_scan_inputs>);
  ops.impl("cuda_scan_inputs_backward", &boxed<run_scan_inputs_backward>);
  ops.impl("cuda_mamba2_steps", &boxed<run_mamba2_steps>);
  ops.impl("cuda_mamba2_steps_backward", &boxed<run_mamba2_steps_backward>);
  ops.impl("cuda_cross_entropy", &boxed<run_cross_entropy>);
  ops.impl("cuda_scale", &boxed<run_scale>);
  ops.impl("cuda_add_rows", &boxed<run_add_rows>);
  ops.impl("cuda_argmax", &boxed<run_argmax>);
  ops.impl("cuda_matvec", &boxed<run_matvec>);
  ops.impl("cuda_conv_forward", &boxed<run_conv_forward>);
  ops.impl("cuda_conv_backward", &boxed<run_conv_backward>);
  ops.impl("cuda_conv_update", &boxed<run_conv_update>);
  ops.impl("cuda_conv_draft", &boxed<run_conv_draft>);
  ops.impl("cuda_gated_norm_forward", &boxed<run_norm_forward>);
  ops.impl("cuda_gated_norm_backward", &boxed<run_norm_backward>);
}

#endif  // CUDA_KERNEL

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
