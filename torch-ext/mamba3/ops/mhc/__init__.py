"""The operators of manifold-constrained hyper-connections."""
