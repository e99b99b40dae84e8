"""The C extension. It is optional: `memory.kernels` gives the same results without it."""
