"""Between slices: the float32 form of a 16-bit tensor travels under a name of its own."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnx import NodeProto

from app.compiler.dtypes import FLOAT32, HALVES
from app.compiler.importer.model import SourceNode, domain_of
from app.compiler.importer.schemas import schema_of
from app.compiler.slices import Port
from app.compiler.variant import Carried, LoopStep, Scanned

HALF_NAMES = frozenset(dtype.name for dtype in HALVES)

_FLOAT32_EXTENSIONS = re.compile(
    "(Q|MultiHead)?Attention|(Bias|Fast|Quick)?Gelu|Fused(Conv|Gemm|MatMul)|TransposeMatMul|MoE"
    "|MatMul(Bnb4|IntegerToFloat|NBits)|Inverse|CausalConvWithState|CropAndResize"
    "|ConvTransposeWithDynamicPads"
)
"""Operators of `com.microsoft` with one float type throughout, that run in float32."""


def get_unrounded_name(name: str) -> str:
    return f"{name} (unrounded)"


def get_declared_name(name: str) -> str:
    """The inverse of `get_unrounded_name`. Any other name is returned as it is."""
    return name.removesuffix(get_unrounded_name(""))


def widen_port(port: Port) -> Port:
    """The port that carries the float32 form of a 16-bit `port`."""
    return replace(
        port,
        name=get_unrounded_name(port.name),
        dtype=FLOAT32.name,
        declared_name=port.name,
        declared_dtype=port.dtype,
    )


def find_half_outputs(
    node: SourceNode, half_inputs: Mapping[str, str], opset: int
) -> dict[str, str] | None:
    """The type of each 16-bit output, given that of each 16-bit input, by name.

    None unless the schema shows that float32 inputs make exactly these outputs float32.
    """
    proto = node.proto
    if proto.domain == "com.microsoft" and _FLOAT32_EXTENSIONS.fullmatch(proto.op_type):
        return dict.fromkeys(node.outputs, next(iter(half_inputs.values())))
    schema = None if domain_of(proto) else schema_of(proto.op_type, "", opset)
    if schema is None or not (schema.inputs and schema.outputs) or proto.op_type == "BitCast":
        return None
    type_variables = {}
    for position, name in enumerate(proto.input):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if name in half_inputs:
            if not formal.is_homogeneous or "tensor(float)" not in formal.types:
                return None
            type_variables[formal.type_str] = half_inputs[name]
    half_outputs = {}
    for position, name in enumerate(proto.output):
        formal = schema.outputs[min(position, len(schema.outputs) - 1)]
        if formal.type_str in type_variables:
            half_outputs[name] = type_variables[formal.type_str]
        elif any("float16" in type_text for type_text in formal.types):
            return None
    return {name: dtype for name, dtype in half_outputs.items() if name}


def can_widen(node: SourceNode, opset: int) -> bool:
    """Whether the node would give float32 results if its first input were a 16-bit tensor."""
    return bool(node.inputs and find_half_outputs(node, {node.inputs[0]: "float16"}, opset))


def widen_node(node: SourceNode, half_names: Sequence[str]) -> SourceNode:
    """The node as it reads and writes the float32 forms of `half_names`."""
    names = {name: get_unrounded_name(name) for name in half_names}
    proto = NodeProto()
    proto.CopyFrom(node.proto)
    proto.input[:] = [names.get(name, name) for name in node.proto.input]
    proto.output[:] = [names.get(name, name) for name in node.proto.output]
    return replace(node, proto=proto, inputs=tuple(names.get(name, name) for name in node.inputs))


def widen_loop(
    step: LoopStep, results: Sequence[Port], has_unrounded: Callable[[str], bool]
) -> tuple[LoopStep, list[Port]]:
    """The step and its results, with float32 for the 16-bit tensors that the body computes.

    A scanned or captured tensor is widened only if `has_unrounded` is true of its name.
    """
    dtypes = {port.name: port.dtype for port in (*step.body.ports, *results)}
    carried = [
        value
        for value in step.carried
        if dtypes[value.before] in HALF_NAMES and dtypes[value.final] in HALF_NAMES
    ]
    stacked = [tensor for tensor in step.stacked if tensor.part.dtype in HALF_NAMES]
    scanned = [tensor for tensor in step.scanned if has_unrounded(tensor.whole)]
    captured = list(filter(has_unrounded, step.captured))
    port_names = {*(v.before for v in carried), *(t.part.name for t in scanned), *captured}
    result_names = {*(v.final for v in carried), *(t.whole for t in stacked)}
    body = replace(
        step.body,
        ports=tuple(widen_port(p) if p.name in port_names else p for p in step.body.ports),
        unrounded_outputs=(*(v.after for v in carried), *(t.part.name for t in stacked)),
    )
    widened_step = replace(
        step,
        body=body,
        captured=tuple(get_unrounded_name(n) if n in captured else n for n in step.captured),
        carried=tuple(_widen_carried(v) if v in carried else v for v in step.carried),
        stacked=tuple(_widen_scanned(t) if t in stacked else t for t in step.stacked),
        scanned=tuple(_widen_scanned(t) if t in scanned else t for t in step.scanned),
    )
    return widened_step, [widen_port(p) if p.name in result_names else p for p in results]


def _widen_carried(value: Carried) -> Carried:
    names = (value.initial, value.before, value.after, value.final)
    return Carried(*map(get_unrounded_name, names))


def _widen_scanned(tensor: Scanned) -> Scanned:
    return replace(tensor, whole=get_unrounded_name(tensor.whole), part=widen_port(tensor.part))
