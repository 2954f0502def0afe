"""MaxPool's indices."""

import numpy as np
import pytest

from tests.engines.host.running import run_single_node
from tests.oracle import assert_close, build, check, compiled, normal, single

GEOMETRIES = [
    ((2, 3, 9), {"kernel_shape": [3], "strides": [2], "pads": [1, 2], "ceil_mode": 1}),
    ((2, 3, 6, 7), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ((1, 2, 6, 7), {"kernel_shape": [2, 3], "dilations": [2, 1], "storage_order": 1}),
    ((1, 2, 4, 5, 3), {"kernel_shape": [2, 3, 2], "auto_pad": "SAME_LOWER", "storage_order": 1}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize(("shape", "attributes"), GEOMETRIES)
def test_max_pool_indices_agree_with_onnx_runtime_at_ties(shape, attributes, dtype):
    x = np.round(normal(*shape)).astype(dtype)
    model, request = single("MaxPool", x, outputs=2, **attributes)
    symbolic_shape = ["N", shape[1], *"DHW"[: len(shape) - 2]]
    check(build(model.graph.node, {"x0": (dtype, symbolic_shape)}, ["y0", "y1"]), request)


def test_max_pool_index_points_at_the_first_nan():
    x = np.float32([[[1, np.nan, np.nan, np.nan, -np.inf, -np.inf]]])
    model, request = single("MaxPool", x, outputs=2, kernel_shape=[2], strides=[2])
    expected = {"y0": np.float32([[[np.nan, np.nan, -np.inf]]]), "y1": np.int64([[[1, 2, 4]]])}
    with compiled(model) as graph:
        assert_close(graph.run(request), expected)


@pytest.mark.parametrize(
    ("auto_pad", "indices"),
    [("SAME_UPPER", [2, 3, 1, 2, 3, 4]), ("SAME_LOWER", [1, 2, 3, 1, 2, 3])],
)
def test_same_padding_of_max_pool_counts_dilations(auto_pad, indices):
    x = np.float32([1, 5, 2, 4, 3, 0])
    options = {"outputs": 2, "kernel_shape": [2], "dilations": [3], "auto_pad": auto_pad}
    expected = [[[x[indices].tolist()]], [[indices]]]
    model, request = single("MaxPool", x[None, None], **options)
    with compiled(model) as graph:
        assert [y.tolist() for y in graph.run(request).values()] == expected
    assert [y.tolist() for y in run_single_node("MaxPool", x[None, None], **options)] == expected
