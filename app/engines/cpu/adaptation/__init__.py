"""Rewrites nodes into the forms that the kernels of the CPU are fastest at."""
