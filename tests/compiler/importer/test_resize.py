"""Operators that round coordinates pick the same pixels as ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.oracle import check, normal, parse, single

TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("asymmetric", "align_corners", "tf_half_pixel_for_nn"),
)
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def make_ramp(size):
    return np.arange(size, dtype=np.float32)


@pytest.mark.parametrize(("before", "after"), [(14, 19), (20, 6), (26, 64)])
def test_nearest_resize_of_fixed_sizes(before, after):
    check(*single("Resize", make_ramp(before), None, None, np.int64([after]), constant=[3]))


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_nearest_resize_of_symbolic_sizes(transformation):
    nodes = (
        f'{mode}_y = Resize<coordinate_transformation_mode = "{transformation}", '
        f'nearest_mode = "{mode}">(x, "", "", size)'
        for mode in NEAREST_MODES
    )
    outputs = ", ".join(f"float[] {mode}_y" for mode in NEAREST_MODES)
    model = f"g (float[N] x, int64[1] size) => ({outputs}) {{ {' '.join(nodes)} }}"
    requests = [
        {"x": make_ramp(before), "size": np.int64([after])}
        for before, after in itertools.product(range(1, 31), range(1, 41))
    ]
    check(parse(model, opset=19), *requests, specialized=False)


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_scale_that_leaves_the_shape_unchanged_copies_the_input(op_type, opset):
    model = f"g (float[N] x) => (float[] y) {{ y = {op_type}(x, scales) }}"
    requests = [{"x": make_ramp(size)} for size in (4, 19, 40)]
    check(parse(model, opset=opset, scales=np.float32([1.05])), *requests, specialized=False)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_nearest_grid_sample_between_two_pixels(padding_mode, align_corners):
    columns = np.arange(-24, 25, dtype=np.float32) / 8
    grid = np.stack([columns, np.zeros_like(columns)], -1)[None, None]
    image = make_ramp(4 + align_corners).reshape(1, 1, 1, -1) + 1
    attributes = {"padding_mode": padding_mode, "align_corners": align_corners}
    check(*single("GridSample", image, grid, mode="nearest", **attributes), specialized=False)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 3, 41, 47), (2, 1, 1, 5), (1, 1, 2, 3, 4)])
def test_affine_grid(size, align_corners):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    model, request = single("AffineGrid", theta, np.int64(size), align_corners=align_corners)
    check(model, request, specialized=False, cancels=True)
