"""Checkpoints in the layout of `mamba_ssm`: where their files are, and what is in them."""
