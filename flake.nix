{
  description = "Mamba-3 kernels for the Hugging Face Hub";

  inputs.kernel-builder.url = "github:huggingface/kernels";

  outputs =
    { self, kernel-builder, ... }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
      # pytest imports every test module before it selects those marked kernels_ci.
      pythonCheckInputs = packages: [
        packages.hypothesis
        packages.numpy
        packages.safetensors
      ];
    };
}
