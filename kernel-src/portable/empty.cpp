// kernel-builder builds a backend only if build.toml gives it a kernel section, and a section needs a source.
// The CPU and ROCm run Python and Triton, so there is nothing to compile.
