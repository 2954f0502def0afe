"""Writes Triton source from the kernel form."""
