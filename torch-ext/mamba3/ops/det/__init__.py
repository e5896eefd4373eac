"""The operators of the deterministic reductions."""
