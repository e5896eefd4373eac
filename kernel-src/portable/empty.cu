// get_kernel refuses a GPU that no kernel section names. This file's section names those that are too old for the
// kernels, so that they load the package and run its portable backend.
