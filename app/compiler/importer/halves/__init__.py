"""Keeps 16-bit floats in float32 between nodes, so that they neither overflow nor lose digits."""
