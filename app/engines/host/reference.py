"""Runs single nodes on `onnx.reference`, for the operators on which it is known to be right."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from app.engines.host.models import Runner

_AUDITED_GROUPS = (
    # ONNX Runtime has no float64 kernel.
    "Acos Acosh Asin Asinh Atan Atanh Binarizer Celu Col2Im Conv Cosh Det Elu GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool HardSigmoid Imputer InstanceNormalization LRN LeakyRelu LpPool "
    "MaxUnpool Mean MelWeightMatrix PRelu Selu Sinh Softplus Softsign Tan ThresholdedRelu",
    # It has no float64 kernel, and in float64 the function body mixes types.
    "Attention",
    # It has no kernel for some other type, and none for a wider one.
    "ArgMax ArgMin BitCast Constant ConstantOfShape CumSum Einsum EyeLike NonZero ReduceL1 "
    "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu TopK Unique",
    # It lacks the operator, or its newest version.
    "Adagrad Adam CausalConvWithState DequantizePacked Expm1 Gemm LinearAttention Log1p Momentum "
    "Pack ScatterElements ScatterND Unpack",
)

_AUDITED_OPERATORS = frozenset(" ".join(_AUDITED_GROUPS).split())
"""Add an operator only after comparing it with its specification, in every opset from 7 on."""


def is_audited(node: NodeProto, version: int) -> bool:
    """Whether the reference computes `node` as its operator's `version` specifies."""
    match node.op_type:
        case "Hardmax":  # it does not flatten the input, as older versions do
            return version >= 13
        case "Resize":  # it takes the scales of version 10 for `roi`
            return version >= 11
    return node.op_type in _AUDITED_OPERATORS


def open_reference(model: ModelProto) -> Runner:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def evaluate(values: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {name: _make_read_only_view(values[name]) for name in evaluator.input_names}
        # A result may be a view of an input, or an array that the evaluator keeps.
        results = [np.array(result) for result in evaluator.run(None, feeds)]
        return dict(zip(evaluator.output_names, results, strict=True))

    return evaluate


def _make_read_only_view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
