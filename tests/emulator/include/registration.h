// Registers the CUDA operators for CPU tensors, in a library that torch.ops.load_library opens.
#pragma once

#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, CPU, library)
#define REGISTER_EXTENSION(name)
