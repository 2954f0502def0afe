"""The models that the benchmarks run: how each is made, and what it is fed."""
