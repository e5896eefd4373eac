"""The depthwise causal convolution, with the functions of the `causal_conv1d` package."""
