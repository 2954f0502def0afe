"""At compile time: decides which library runs a host partition."""

import onnx
from onnx import ModelProto

from app.compiler.importer.functions import inline_functions
from app.compiler.source import all_nodes
from app.engines.host.lists import LIST_OPERATORS
from app.engines.host.models import lower_opset
from app.engines.host.sessions import Segment, open_segment
from app.engines.host.support import find_unsupported_reason


def build_segment(model: ModelProto) -> Segment:
    """Pair `model` with its library. Raises ModelError if no library can run one of its nodes."""
    model = inline_functions(model)
    lower_opset(model)
    segment = Segment(model.SerializeToString(), "onnxruntime")
    # Only the interpreter runs a Scan of zero iterations. It gives the others to ONNX Runtime.
    has_scan = any(node.op_type == "Scan" for node in all_nodes(model))
    if not has_scan and not find_unsupported_reason(model) and _can_open(segment):
        on_lists = all(not n.domain and n.op_type in LIST_OPERATORS for n in model.graph.node)
        return Segment(segment.model, "lists") if on_lists else segment
    typed = Segment(onnx.shape_inference.infer_shapes(model).SerializeToString(), "interpreter")
    open_segment(typed, threads=1)
    return typed


def _can_open(segment: Segment) -> bool:
    """The error is dropped: the interpreter then reports the node that causes it."""
    try:
        open_segment(segment, threads=1)
    except Exception:
        return False
    return True
