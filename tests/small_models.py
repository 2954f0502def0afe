"""Models in ONNX's text syntax, for tests of the service."""

import numpy as np
import onnx


def text_model(graph):
    return f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>\n{graph}'.encode()


def scale(factor=2):
    """y = factor * x, for x of the shape [N, 2]."""
    return text_model(
        f"scale (float[N, 2] x) => (float[N, 2] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    )


def identity(element_type):
    return text_model(f"same ({element_type}[N] x) => ({element_type}[N] y) {{ y = Identity(x) }}")


SUM_AND_QUOTIENT = text_model(
    """two (float[N] a, float[N] b) => (float[N] sum, float[N] quotient) {
        sum = Add(a, b)
        quotient = Div(a, b)
    }"""
)

LOOKUP = text_model(
    """lookup (int64[N] i) => (float[N] y) <float[3] table = {10, 20, 30}> {
        [pick] y = Gather(table, i)
    }"""
)

COUNT_TO = text_model(
    """count (int64 n) => (float y) <float zero = {0}, bool go = {1}> {
        y = Loop(n, go, zero) <body = b (int64 i, bool on, float sum) => (bool still, float next) {
            one = Constant<value = float {1}>()
            still = Identity(on)
            next = Add(sum, one)
        }>
    }"""
)

UNKNOWN_OPERATOR = text_model("odd (float[N, 2] x) => (float[N, 2] y) { y = NoSuchOperator(x) }")


def with_external_weights(weights, location="weights.data"):
    """The bytes of a model for y = x + weights, and of its external data file."""
    model = onnx.parser.parse_model(
        text_model("shift (float[2] x) => (float[2] y) { y = Add(x, w) }").decode()
    )
    tensor = model.graph.initializer.add(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return model.SerializeToString(), np.array(weights, np.float32).tobytes()


def layered(seed, width=32):
    """A model with weights and activations in scratch memory, and a function that answers as it."""
    first, second = np.random.default_rng(seed).standard_normal((2, width, width), np.float32)
    text = f"""layers (float[N, {width}] x) => (float[N, {width}] y) {{
        h = MatMul(x, first)
        r = Relu(h)
        y = MatMul(r, second)
    }}"""
    model = onnx.parser.parse_model(text_model(text).decode())
    for name, weights in (("first", first), ("second", second)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model.SerializeToString(), lambda x: np.maximum(x @ first, 0) @ second
