"""The CPU engine: kernels as LLVM IR with explicit vectors, and the native scheduler."""
