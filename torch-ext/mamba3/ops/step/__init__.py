"""One token at a time, in place on a pool of states: checks, then the choice of backend, then one of two forms."""
