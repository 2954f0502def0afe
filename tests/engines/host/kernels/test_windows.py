"""The NumPy kernels for sliding windows, against ONNX Runtime's float32 kernels."""

import itertools

import numpy as np
import pytest

from app.engines.host.kernels.windows import compute_average_pool, compute_max_pool
from tests.oracle import assert_close, normal, oracle, single

GEOMETRIES = [
    *({"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")),
    *(
        {"auto_pad": "NOTSET", "pads": pads, "ceil_mode": ceil_mode, "dilations": dilations}
        for pads, ceil_mode, dilations in itertools.product(
            ([0, 0, 0, 0], [1, 0, 1, 2]), (0, 1), ([1, 1], [2, 1])
        )
    ),
]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("flag", [0, 1])
def test_pools_agree_with_onnx_runtime(geometry, flag):
    x = np.round(abs(normal(2, 3, 7, 9)) * 3)
    attributes = {"kernel_shape": [2, 3], "strides": [2, 3], **geometry}
    model, request = single("AveragePool", x, count_include_pad=flag, **attributes)
    averages = compute_average_pool(x, count_include_pad=flag, **attributes)
    assert_close(averages.astype(np.float32), oracle(model)(request)["y0"])
    model, request = single("MaxPool", x, outputs=2, storage_order=flag, **attributes)
    maxima, indices = compute_max_pool(x, storage_order=flag, **attributes)
    assert_close({"y0": maxima, "y1": indices}, oracle(model)(request))
