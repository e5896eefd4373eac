"""A Mamba-2 layer from its input projection on: convolution, scan, gated norm and output projection."""
