"""The CUDA engine beside PyTorch, on seeded models: `python -m benchmarks.gpu`."""
