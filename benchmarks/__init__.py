"""Graphkiln measured beside its peers. Each command is a module: `python -m benchmarks.kernels`."""

import os

# These libraries report usage to their makers unless told not to before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
