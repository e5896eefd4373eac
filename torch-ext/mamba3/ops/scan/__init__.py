"""The Mamba-3 scan: checks, then the choice of backend, then the CUDA or the portable form."""
