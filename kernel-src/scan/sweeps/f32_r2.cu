#include "scan/sweeps/launch.cuh"

template mamba3::Sweeps mamba3::compiled_sweeps<mamba3::F32, 2>();
