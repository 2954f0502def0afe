import itertools

import msgspec
import numpy as np
import pytest
from PIL import Image

from app.compiler.images import ImageInput
from app.compiler.options import CompileOptions
from app.errors import InputError, ModelError
from tests.oracle import assert_close, compiled, normal, oracle, parse

SIDES = (1, 2, 7, 32, 33, 64, 100, 257)
SIZES = [*itertools.product(SIDES, SIDES), (480, 640), (1001, 333)]
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def preprocessing(shape="N, C, H, W", opset=21, **config):
    """A graph whose output is its preprocessed input."""
    return with_image(
        parse(f"g (float[{shape}] x) => (float[] y) {{ y = Identity(x) }}", opset), **config
    )


def with_image(model, **config):
    image = msgspec.convert({"layout": "nhwc"} | config, ImageInput)
    return compiled(model, CompileOptions(image_inputs={"x": image}))


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def result(graph, pixels, **parameters):
    """It fails if the image's size needs a compile."""
    given = {f"x.{name.replace('__', '.')}": value for name, value in parameters.items()}
    return graph.program.run({"x": pixels[None], **given})["y"][0]


def resized(pixels, width, height, kind="bilinear"):
    """By Pillow, across and then down: in one call, its order depends on the sizes."""
    across = Image.fromarray(pixels).resize((width, len(pixels)), FILTERS[kind])
    return np.asarray(across.resize((width, height), FILTERS[kind]))


def assert_same_levels(actual, expected):
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("kind", FILTERS)
def test_resizing_matches_pillow_for_every_size_without_another_compile(kind):
    with preprocessing(
        steps=[{"op": "resize", "width": 48, "height": 32, "filter": kind}]
    ) as graph:
        for size in SIZES:
            pixels = noise(*size, 3)
            assert_same_levels(result(graph, pixels), resized(pixels, 48, 32, kind))
            at_once = np.asarray(Image.fromarray(pixels).resize((48, 32), FILTERS[kind]))
            assert kind == "bicubic" or np.abs(result(graph, pixels) - at_once).max() <= 1


@pytest.mark.parametrize("kind", FILTERS)
def test_the_usual_classifier_steps_match_pillow_and_numpy(kind):
    mean, scale = np.float32([123.7, 116.3, 103.5]), np.float32([0.017, 0.018, 0.016])
    steps = [
        {"op": "resize", "shortest_side": 36, "filter": kind},
        {"op": "crop", "width": 32, "height": 30},
        {"op": "normalize", "mean": mean.tolist(), "min": 2, "scale": scale.tolist()},
    ]
    with preprocessing("N, 3, 30, 32", opset=9, layout=None, steps=steps) as graph:
        for height, width in SIZES:
            pixels = noise(height, width, 3)
            wide, tall = (36 * side // min(height, width) for side in (width, height))
            left, top = (wide - 32) // 2, (tall - 30) // 2
            whole = resized(pixels, wide, tall, kind)
            levels = result(graph, pixels).transpose(1, 2, 0) / scale + mean + 2
            assert np.abs(levels - levels.round()).max() < 1e-3
            assert_same_levels(levels.round(), whole[top : top + 30, left : left + 32])
        with pytest.raises(InputError, match="so narrow an image would get one of 72000"):
            result(graph, noise(1, 2000, 3))


def test_steps_apply_in_order():
    steps = [
        {"op": "crop", "left": 1, "top": 2, "width": 5, "height": 3},
        {"op": "pad", "left": 1, "value": 114},
        {"op": "swap"},
        {"op": "normalize", "scale": 0.5},
        {"op": "pad", "top": 2, "bottom": 1, "right": 3, "value": -0.25},
    ]
    pixels = noise(9, 8, 4)
    expected = np.pad(pixels[2:5, 1:6, 1:], [(0, 0), (1, 0), (0, 0)], constant_values=114)
    expected = np.pad(expected[..., ::-1] / 2, [(2, 1), (0, 3), (0, 0)], constant_values=-0.25)
    with preprocessing(format="xrgb8888", steps=steps) as graph:
        assert result(graph, pixels).tolist() == expected.tolist()


@pytest.mark.parametrize("source", ["nv12", "nv21"])
def test_planar_yuv_becomes_rgb_as_in_pillow(source):
    with preprocessing(format=source, steps=[{"op": "color", "preset": "yuv_to_rgb"}]) as graph:
        for height, width in ((2, 2), (6, 10), (48, 34)):
            luma, chroma = noise(height, width), noise(height // 2, width // 2, 2)
            pairs = chroma if source == "nv12" else chroma[..., ::-1]
            planes = np.concatenate([luma, pairs.reshape(-1, width)])
            yuv = np.dstack([luma, chroma.repeat(2, 0).repeat(2, 1)])
            expected = Image.frombytes("YCbCr", (width, height), yuv.tobytes()).convert("RGB")
            assert np.abs(result(graph, planes) - np.asarray(expected)).max() <= 1
        for shape in ((4, 2), (3, 3)):
            with pytest.raises(InputError, match="left over"):
                result(graph, noise(*shape))


def test_a_colour_matrix_and_bias_match_numpy():
    matrix, bias = [[0.5, 0.25, 0], [0, -1, 0], [1, 1, 1]], [3, 255, -100]
    pixels = noise(5, 6, 3)
    expected = np.floor(pixels @ np.array(matrix).T + bias + 0.5).clip(0, 255)
    with preprocessing(steps=[{"op": "color", "matrix": matrix, "bias": bias}]) as graph:
        assert result(graph, pixels).tolist() == expected.tolist()


def test_grey_can_feed_three_channels_of_a_model_without_a_batch_axis():
    steps = [{"op": "resize", "width": 6, "height": 5}, {"op": "swap", "order": [0, 0, 0]}]
    pixels = noise(20, 11, 1)
    with preprocessing("3, 5, 6", format="grey", layout=None, steps=steps) as graph:
        planes = graph.run({"x": pixels[None]})["y"]
    for plane in planes:
        assert_same_levels(plane, resized(pixels[..., 0], 6, 5))


def test_dynamic_mode_takes_parameters_per_request_without_a_compile():
    steps = [
        {"op": "crop", "left": 0, "top": 0, "width": 20, "height": 20},
        {"op": "resize", "width": 8, "height": 8},
        {"op": "normalize"},
        {"op": "pad"},
    ]
    pixels = noise(40, 50, 3)
    n = np.array
    with preprocessing(mode="dynamic", steps=steps) as graph:
        expected = resized(pixels[:20, :20], 8, 8)
        assert_same_levels(result(graph, pixels), expected)
        moved = result(
            graph,
            pixels,
            crop__left=n(7),
            crop__height=n(33),
            resize__width=n(30),
            normalize__scale=n(-1, np.float32),
            pad__top=n(2),
        )
        assert not moved[:2].any()
        assert_same_levels(-moved[2:], resized(pixels[:33, 7:27], 30, 8))
        for parameters, problem in (
            ({"crop__left": n(31)}, "width of 50, and the crop needs 51"),
            ({"crop__top": n(-1)}, "top is -1"),
            ({"resize__width": n(2**62)}, "width may be up to 65536"),
        ):
            with pytest.raises(InputError, match=problem):
                result(graph, pixels, **parameters)


def test_a_model_with_static_image_steps_can_still_be_batched_and_specialised():
    model = parse(
        "g (float[N, 3, 8, 8] x) => (float[N, 4, 6, 6] y) { y = Conv(x, w) }", w=normal(4, 3, 3, 3)
    )
    pixels = noise(3, 16, 16, 3)
    small = np.stack([resized(each, 8, 8) for each in pixels])
    expected = oracle(model)({"x": small.transpose(0, 3, 1, 2).astype(np.float32, order="C")})
    with with_image(model, layout=None, steps=[{"op": "resize", "width": 8, "height": 8}]) as graph:
        for _ in range(2):
            assert_close(graph.program.run({"x": pixels}, batched=True), expected)
            graph.settle()


def test_steps_that_cannot_give_the_models_shape_fail_the_compile():
    steps = [{"op": "crop", "width": 9, "height": 8}]
    with (
        pytest.raises(ModelError, match="leave a width of 9, but the model takes 8"),
        preprocessing("N, 3, 8, 8", layout=None, steps=steps),
    ):
        pass


def test_without_a_resize_only_the_models_own_size_is_taken():
    with preprocessing("N, 3, 4, 5", layout=None) as graph:
        assert_close(result(graph, noise(4, 5, 3)), np.float32(noise(4, 5, 3).transpose(2, 0, 1)))
        with pytest.raises(InputError, match="leave a height of 6, but the model takes 4"):
            graph.run({"x": noise(1, 6, 5, 3)})
