// kernel-builder builds a backend only if build.toml gives it a kernel section, and a section needs a source.
// The CPU runs the portable backend, which is all Python, so there is nothing to compile.
