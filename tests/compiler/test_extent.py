import onnx
import pytest

from app.compiler.extent import Extent, check_extent
from app.compiler.source import ModelFiles, read_model
from app.errors import LimitError

HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>\n'


def branches(depth):
    opened = "".join(
        f"y{n} = If(c) <else_branch = e () => (float z{n}) {{ z{n} = Neg(x) }}, "
        f"then_branch = t () => (float y{n + 1}) {{"
        for n in range(depth)
    )
    body = f"{opened} y{depth} = Abs(x)" + "}>" * depth
    return f"{HEADER} g (bool c, float x) => (float y0) {{ {body} }}"


def calls(depth, last="Neg"):
    """Each function calls the next twice."""
    text = HEADER + "g (float x) => (float y) { y = local.f0(x) }"
    for n in range(depth):
        step = f"local.f{n + 1}" if n + 1 < depth else last
        text += f'\n<domain: "local"> f{n} (a) => (c) {{ b = {step}(a) c = {step}(b) }}'
    return text


@pytest.mark.parametrize(("text", "extent"), [(branches(3), (7, 3)), (calls(40), (2**40, 40))])
def test_a_model_passes_at_the_limits_and_is_refused_just_past_them(text, extent):
    model, (nodes, nesting) = onnx.parser.parse_model(text), extent
    check_extent(model, Extent(nodes, nesting))
    with pytest.raises(LimitError, match="MAX_NODES"):
        check_extent(model, Extent(nodes - 1, nesting))
    with pytest.raises(LimitError, match="MAX_NESTING"):
        check_extent(model, Extent(nodes, nesting - 1))


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(LimitError, match="calls itself"):
        check_extent(onnx.parser.parse_model(calls(2, "local.f0")), Extent(9, 200))


def test_subgraphs_deeper_than_protobuf_reads_are_named_as_the_cause(tmp_path):
    graph = (model := onnx.ModelProto(ir_version=10)).graph
    for _ in range(40):
        graph = graph.node.add().attribute.add().g
    graph.name = "innermost"
    for content in (branches(40).encode(), model.SerializeToString()):
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(LimitError, match="subgraphs nest"):
            read_model(ModelFiles(str(tmp_path / "model"), {}, ""))
