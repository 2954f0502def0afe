"""Opens ONNX Runtime sessions, with the optimiser off."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state

from app.engines.host.corrections import apply_corrections

_FATAL_ONLY = 4

_SATURATION_PROBE = """
<ir_version: 7, opset_import: ["" : 13]>
probe (uint8[M, K] a, int8[K, N] b) => (int32[M, N] y) { y = MatMulInteger(a, b) }
"""


class OrtSession:
    """A function from values by name to the model's outputs. Threads may share it."""

    def __init__(self, content: bytes, threads: int) -> None:
        session = _create_session(apply_corrections(content, _int8_saturates()), threads)
        self._session = session
        self._inputs = [value.name for value in session.get_inputs()]
        self._defaulted = [value.name for value in session.get_overridable_initializers()]
        self.output_types: dict[str, str] = {v.name: v.type for v in session.get_outputs()}
        """As ONNX's schemas spell them, such as `tensor(float)`."""

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {name: values[name] for name in self._inputs}
        for name in self._defaulted:
            if name in values:
                feeds[name] = values[name]
        return dict(zip(self.output_types, self._session.run(None, feeds), strict=True))


def is_kernel_rejection(error: Exception) -> bool:
    """Whether a kernel was found for the node, and its constructor then failed."""
    return "Exception during initialization" in str(error)


@cache
def is_known_operator(domain: str, op_type: str) -> bool:
    schemas = onnxruntime_pybind11_state.get_all_operator_schema()
    return any((schema.domain, schema.name) == (domain, op_type) for schema in schemas)


def _create_session(content: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    # Its optimiser has known wrong answers, and its spinning threads would starve ours.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


@cache
def _int8_saturates() -> bool:
    """Whether uint8 x int8 kernels add pairs in int16 on this processor, as x86 without VNNI."""
    session = _create_session(onnx.parser.parse_model(_SATURATION_PROBE).SerializeToString(), 1)
    a, b = np.full((4, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    (product,) = session.run(None, {"a": a, "b": b})
    return bool((product != 64 * 255 * 127).any())
