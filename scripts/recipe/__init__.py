"""The build recipe: build.toml in, variants that `kernels.get_kernel` loads, or a wheel, out."""
