"""Pools with delayed writes: their pages, the moves in and out, and a step over one token or a draft."""
