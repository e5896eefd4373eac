"""Context parallelism: one sequence, split across the ranks of a process group."""
