"""Each primitive's NumPy meaning, which constant folding uses, against its compiled loop body."""

import numpy as np
import pytest

from app.compiler.dtypes import FLOAT32
from app.compiler.expressions import Placeholder, apply
from app.compiler.primitives.products import Attention
from tests.oracle import assert_close, compiled, estimate_magnitudes, normal, run, single

IMAGE, CUBE = normal(2, 6, 7, 9), normal(3, 4, 5)
ROWS = np.int64([[[2, -1, 0, 1, 2]] * 4] * 2)

NODES = {
    "map": ("Sub", [CUBE, normal(4, 1)], {}),
    "reduce": ("ReduceProd", [CUBE, np.int64([0, 2])], {}),
    "softmax": ("Softmax", [CUBE], {"axis": 1}),
    "normalize": ("LayerNormalization", [CUBE, normal(4, 5)], {"axis": 1}),
    "normalize without centring": ("RMSNormalization", [CUBE, normal(5)], {}),
    "accumulate": ("CumSum", [CUBE, np.int64(1)], {"exclusive": 1, "reverse": 1}),
    "view": ("Slice", [CUBE, *np.int64([[3, 0], [0, 5], [1, 2], [-2, 2]])], {}),
    "reshape": ("DepthToSpace", [normal(2, 8, 3, 2)], {"blocksize": 2}),
    "gather": ("GatherElements", [CUBE, ROWS], {}),
    "scatter": ("ScatterElements", [CUBE, ROWS[:1], normal(1, 4, 5)], {}),
    "scatter by sums": ("ScatterElements", [CUBE, ROWS, normal(2, 4, 5)], {"reduction": "add"}),
    "concat": ("Concat", [CUBE, normal(3, 2, 5)], {"axis": 1}),
    "pad": ("Pad", [CUBE, np.int64([1, 0, 2, 0, 3, 1]), np.float32(7)], {}),
    "iota": ("Trilu", [CUBE], {}),
    "matmul": ("MatMul", [CUBE, normal(2, 1, 5, 1)], {}),
    "matmul in plain loops": ("MatMul", [CUBE.astype("d"), normal(5, 3, dtype="d")], {}),
    "window": ("MaxPool", [IMAGE], {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1]}),
    "window of sums": ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "dilations": [2, 3]}),
    **{
        f"convolution of {dtype}": (
            "Conv",
            [IMAGE.astype(dtype), normal(4, 3, 3, 2, dtype=dtype)],
            {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]},
        )
        for dtype in ("float32", "float64")
    },
}


@pytest.mark.parametrize("name", NODES)
def test_folding_gives_what_the_kernel_gives(name):
    op_type, inputs, attributes = NODES[name]
    model, request = single(op_type, *inputs, opset=23, **attributes)
    folded, _ = single(op_type, *inputs, constant=range(len(inputs)), opset=23, **attributes)
    with compiled(model) as kernel, compiled(folded) as graph:
        magnitudes = estimate_magnitudes(kernel.run, request)
        assert_close(kernel.run(request), graph.run({}), 2e-6, magnitude=magnitudes)
        labels = {task.label for leg in graph.legs() for task in leg.plan.main if task.call}
    assert all(label.startswith("copy") for label in labels)


def test_attention_means_what_its_kernel_gives():
    model = """g (float[2, 3, 8] q, float[2, 8, 5] k, float[2, 5, 4] v, float[3, 5] m)
        => (float[] y) { p = MatMul(q, k)  s = Add(p, m)  w = Softmax(s)  y = MatMul(w, v) }"""
    inputs = {"q": normal(2, 3, 8), "k": normal(2, 8, 5), "v": normal(2, 5, 4), "m": normal(3, 5)}
    product, mask = (Placeholder(FLOAT32, (), (), number) for number in (0, 3))
    meaning = Attention(apply("add", product, mask), zero_nan=False).evaluate(*inputs.values())
    assert_close(
        run(model, inputs)["y"], meaning, 1e-6, magnitude=abs(inputs["v"]).max(1, keepdims=True)
    )
