"""Rewrites of the graph that hold on every device."""
