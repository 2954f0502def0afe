"""The host engine: ONNX Runtime, or else NumPy, for nodes that no native engine claims."""

import os

# ONNX Runtime's wheel reports usage over the network unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
