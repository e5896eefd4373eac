"""The Mamba-3 layer, and the language model built from it."""
