"""From an ONNX model to a plan: import, sizes, passes, fusion, memory planning, lowering."""
