"""Decides how tensors lie in memory, and which nodes share a kernel."""
