"""Which nodes and types must not be given to ONNX Runtime, though it would open a session."""

import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from app.compiler.source import all_nodes
from app.engines.host.models import Types, get_attributes, get_element_type, walk_graphs

_TYPE_DEPENDENT_DEFECTS = ("ConvInteger", "GRU", "Gather", "LSTM", "RNN", "Resize", "Unique")
"""The operators for which `_find_defect` needs inferred types."""

_RESIZE_INTEGERS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32)
_FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_NONPAD_KV_SEQLEN_INPUT = 6


def find_unsupported_reason(model: ModelProto) -> str | None:
    """Return why ONNX Runtime must not run `model`, or None if it may."""
    if any(node.op_type in _TYPE_DEPENDENT_DEFECTS for node in all_nodes(model)):
        model = onnx.shape_inference.infer_shapes(model)
    for value in (*model.graph.input, *model.graph.output):
        if not _is_numpy_type(value.type):
            return f"ONNX Runtime's Python interface cannot pass the type of {value.name!r}"
    for graph, types in walk_graphs(model.graph, {}):
        for node in graph.node:
            is_standard = node.domain in ("", "ai.onnx.ml")
            if is_standard and node.input and (defect := _find_defect(node, types)):
                return f"ONNX Runtime's {node.op_type} {defect}"
    return None


def _find_defect(node: NodeProto, types: Types) -> str | None:
    """What is wrong with the kernel for `node`: a wrong result, or a failure on valid inputs."""
    attributes, element_type = get_attributes(node), get_element_type(types, node.input[0])
    dilations = attributes.get("dilations", ())
    is_dilated = any(dilation > 1 for dilation in dilations)
    is_same_padded = b"SAME" in attributes.get("auto_pad", b"")
    match node.op_type:
        case "Attention" if any(node.input[_NONPAD_KV_SEQLEN_INPUT:]):
            return "fails on a mask that is shorter than the keys"
        case "AveragePool" | "LpPool" | "MaxPool" if is_dilated and is_same_padded:
            return "ignores dilations when it computes SAME padding"
        case "Bernoulli":
            return "follows a function body that draws 1 with probability 1 - p"
        case "Col2Im" if is_dilated and len(dilations) != 2:
            return "mixes the channels of a dilated image that is not 2-D"
        case "ConvInteger" if not all(_is_scalar(types, name) for name in node.input[3:] if name):
            return "fails on a zero point for each channel"
        case "DFT":
            return "loses precision"
        case "Gather" if element_type == TensorProto.STRING and not _is_on_last_axis(node, types):
            return "copies only the first string of each slice"
        case "GRU" | "LSTM" | "RNN" if element_type == TensorProto.DOUBLE:
            return "does not support float64"
        case "GRU" | "LSTM" | "RNN" if attributes.get("layout"):
            return "does not support layout=1"
        case "LinearAttention":
            return "fails at run time"
        case "LRN" if attributes.get("size", 1) % 2 == 0:
            return "rejects an even size"
        case "Resize" if attributes.get("mode") == b"cubic" and element_type in _RESIZE_INTEGERS:
            return "fails on integers in cubic mode"
        case "Scaler" if len(attributes.get("offset", ())) != len(attributes.get("scale", ())):
            return "rejects an offset and a scale of different lengths"
        case "ScatterElements" | "ScatterND" if attributes.get("reduction") == b"mean":
            return 'ignores reduction="mean"'
        case "StringNormalizer":
            return "depends on the installed locales"
        case "Unique" if element_type in _FLOAT_TYPES:
            return "treats NaN as equal to every value"
    return None


def _is_on_last_axis(node: NodeProto, types: Types) -> bool:
    """Whether the `axis` of `node` is known to be the last axis of its first input."""
    rank = len(types[node.input[0]].tensor_type.shape.dim)
    return get_attributes(node).get("axis", 0) in (-1, rank - 1)


def _is_scalar(types: Types, name: str) -> bool:
    """Whether the value is known to have one element."""
    tensor_type = types.get(name, TypeProto()).tensor_type
    return tensor_type.HasField("shape") and all(d.dim_value == 1 for d in tensor_type.shape.dim)


def _is_numpy_type(value_type: TypeProto) -> bool:
    """False for complex numbers and the types of `ml_dtypes`, also in a sequence or optional."""
    kind = value_type.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _is_numpy_type(getattr(value_type, kind).elem_type)
    return value_type.tensor_type.elem_type < TensorProto.COMPLEX64
