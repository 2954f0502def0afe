"""Loads Graphkiln and the servers that it would replace with `wrk`, on loopback."""
