"""Runs plans on an NVIDIA GPU. Only `discovery` can be imported without the `cuda` extra."""
