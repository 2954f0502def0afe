"""Flows: their definitions, how those are checked and flattened, and the queues that run them."""
