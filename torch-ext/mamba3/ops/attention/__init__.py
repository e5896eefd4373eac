"""Softmax attention on torch's own kernels: over rows, over packed sequences, and over a pool of keys and values."""
