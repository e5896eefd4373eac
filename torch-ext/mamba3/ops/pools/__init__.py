"""Pools of states, in which each sequence has a slot: their checks, the moves in and out, and the scan on them."""
