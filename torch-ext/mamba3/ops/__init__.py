"""The operators. Each has its api, its CUDA or Triton form, its portable form and its reference."""
