"""Small graphs written node by node, which measure call overhead and memory traffic."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper


class _Graph:
    """A graph from rows `x` to rows `y`, in which the last node added gives `y`."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def weight(self, value: ArrayLike) -> str:
        name = f"weight_{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def add(self, op_type: str, *inputs: str, axes: Sequence[int] | None = None) -> str:
        name = f"{op_type.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, axes=axes))
        return name

    def save(self, path: Path, input_width: int, output_width: int) -> None:
        self._nodes[-1].output[0] = "y"
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", input_width])
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", output_width])
        graph = helper.make_graph(self._nodes, path.parent.name, [x], [y], self._weights)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, path)


def mlp(path: Path) -> None:
    """64-256-128-10 with ReLU and softmax."""
    widths = (64, 256, 128, 10)
    rng = np.random.default_rng(0)
    graph = _Graph()
    value = "x"
    for rows, columns in pairwise(widths):
        weight = graph.weight(rng.normal(0, (2 / rows) ** 0.5, (rows, columns)))
        bias = graph.weight(rng.normal(0, 0.1, columns))
        value = graph.add("Gemm", value, weight, bias)
        value = graph.add("Softmax" if columns == widths[-1] else "Relu", value)
    graph.save(path, widths[0], widths[-1])


def layers(path: Path, width: int, seed: int) -> None:
    """Two layers through 128 units and back to `width`, so that such models can be chained."""
    rng = np.random.default_rng(seed)
    graph = _Graph()
    value = "x"
    for shape in ((width, 128), (128, width)):
        weight = graph.weight(rng.normal(0, shape[0] ** -0.5, shape))
        value = graph.add("Tanh", graph.add("MatMul", value, weight))
    graph.save(path, width, width)


def chain(path: Path) -> None:
    """A row normalisation, spelled out, followed by twelve element-wise operators."""
    width = 1024
    rng = np.random.default_rng(0)
    graph = _Graph()
    add, weight = graph.add, graph.weight

    centred = add("Sub", "x", add("ReduceMean", "x", axes=[-1]))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=[-1])
    normal = add("Div", centred, add("Sqrt", add("Add", variance, weight(1e-5))))

    scaled = add("Mul", normal, weight(rng.uniform(0.5, 1.5, width)))
    shifted = add("Add", scaled, weight(rng.normal(0, 0.1, width)))
    gated = add("Mul", shifted, add("Sigmoid", shifted))
    bent = add("Tanh", add("Mul", gated, weight(0.8)))
    mixed = add("Relu", add("Sub", add("Add", bent, "x"), weight(0.1)))
    add("Add", add("Sqrt", add("Abs", shifted)), mixed)
    graph.save(path, width, width)
