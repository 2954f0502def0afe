"""A small language for writing LLVM IR, and the emitter of scalar expressions."""
