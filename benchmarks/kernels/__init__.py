"""Times Graphkiln, ONNX Runtime and OpenVINO in one process, from NumPy to NumPy."""
