"""The choice of a token from logits."""
