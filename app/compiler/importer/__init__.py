"""Turns ONNX nodes into primitives, one slice of the model at a time."""
