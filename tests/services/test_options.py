import pytest

from app.compiler.signature import Signature, TensorSpec
from app.errors import OptionError
from app.services.options import check_server_defaults, patched, resolve


def signature(**shapes):
    return Signature(tuple(TensorSpec(name, "float32", s) for name, s in shapes.items()), ())


PAIR = signature(x=("N", 3, None), y=("M",))
TEXT = signature(ids=("batch", "length"), mask=("batch", "length"))
IMAGE = signature(x=("N", 3, "H", "W"))


@pytest.mark.parametrize(
    "ranges",
    [
        "[1~20,3,-1],[8]",
        " [1 ~ 20, -1, -1] , [8] ",
        {"x": [[1, 20], 3, -1], "y": [8]},
        {"x": ["1~20", None, [0, None]], "y": "[8~8]"},
    ],
)
def test_ranges_mean_the_same_as_text_and_as_json(ranges):
    assert resolve({"shape_ranges": ranges}, PAIR).compile.shape_ranges == {
        "x": ((1, 20), (3, 3), (0, None)),
        "y": ((8, 8),),
    }


def test_pinned_shapes_and_ranges_both_hold():
    options = {"input_shapes": {"x": [-1, 3, 7]}, "shape_ranges": {"x": [[1, 4], -1, [1, 9]]}}
    assert resolve(options, PAIR).compile.shape_ranges == {"x": ((1, 4), (3, 3), (7, 7))}


@pytest.mark.parametrize(
    ("model", "options", "kind", "shapes"),
    [
        (signature(a=(None, 2), b=(None,)), {"gears": [4]}, "batch_size", [(4, 2), (4,)]),
        (TEXT, {"gears": [[2, 16]]}, "dimensions", [(2, 16), (2, 16)]),
        (TEXT, {"gears": [[2, 16, 2, 16]]}, "dimensions", [(2, 16), (2, 16)]),
        (TEXT, {"gears": [2], "input_shapes": {"ids": [-1, 8]}}, "batch_size", [(2, 8), (2, 8)]),
        (IMAGE, {"gears": [[5, 6]], "input_shapes": "[1,3,-1,-1]"}, "image_size", [(1, 3, 5, 6)]),
        (signature(x=None), {"gears": [{"x": [2, 2]}]}, "dimensions", [(2, 2)]),
    ],
)
def test_a_gear_becomes_the_shapes_of_all_inputs(model, options, kind, shapes):
    resolved = resolve(options, model)
    assert (resolved.gear_kind, list(resolved.compile.gears[0].values())) == (kind, shapes)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precison": "fp32"}, "no option 'precison'.*precision"),
        ({"precision": "fp8"}, "'fp16' or 'bf16'"),
        ({"device": "cuda:01"}, "logical id"),
        ({"device": "tpu"}, "auto"),
        ({"max_variants": 0}, "max_variants"),
        ({"shape_ranges": "[1,3,4]"}, "one shape for each"),
        ({"shape_ranges": {"z": [1]}}, "'z'"),
        ({"shape_ranges": {"x": [1, 4, 1]}}, r"does not fit \[-1,3,-1\]"),
        ({"shape_ranges": {"x": [1, 3]}}, "does not fit"),
        ({"shape_ranges": {"y": [[9, 2]]}}, "least to greatest"),
        ({"shape_ranges": {"y": [-2]}}, "least to greatest"),
        ({"shape_ranges": {"y": [1.5]}}, "shape_ranges cannot be"),
        ({"input_shapes": {"y": ["1~2"]}}, "shape_ranges"),
        ({"gears": [1, 2]}, r"\['N', 'x\[2\]', 'M'\]"),
        ({"gears": [[1, 1, 1], [1, 1, 1]]}, "twice"),
        ({"gears": [[1, 1, 9]], "shape_ranges": {"y": [[1, 8]]}}, "does not fit"),
        ({"gears": [{"y": [1]}]}, "leaves 'x' dynamic"),
        ({"gears": [[1, 1, n] for n in range(1, 102)]}, "at most 100"),
        ({"gears_only": True}, "lists none"),
    ],
)
def test_a_bad_option_is_explained(options, words):
    with pytest.raises(OptionError, match=words):
        resolve(options, PAIR)


def test_null_unsets_a_known_option_only():
    assert patched({"precision": "strict", "batching": False}, {"precision": None}) == {
        "batching": False
    }
    with pytest.raises(OptionError):
        patched({}, {"precison": None})


def test_the_server_cannot_set_an_option_that_depends_on_the_model():
    with pytest.raises(OptionError, match="gears"):
        check_server_defaults({"gears": [1]})
