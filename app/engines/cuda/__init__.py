"""The CUDA engine: generates Triton kernels, and launches them on an NVIDIA GPU."""
