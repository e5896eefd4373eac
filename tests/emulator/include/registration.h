// Registers the CUDA operators for CPU tensors, in a library that torch.ops.load_library opens.
#pragma once

#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define EMULATED_CUDA CPU
#define EMULATED_Meta Meta
#define EMULATED_CompositeImplicitAutograd CompositeImplicitAutograd
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, EMULATED_##key, library)
#define REGISTER_EXTENSION(name)
