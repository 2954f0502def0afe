"""At run time: runs a host partition."""

from dataclasses import dataclass
from typing import Any, Literal

import onnx

from app.compiler.importer.model import domain_of
from app.engines.host.interpreter import Interpreter
from app.engines.host.lists import ListEvaluator
from app.engines.host.models import Runner
from app.engines.host.onnx_runtime import OrtSession
from app.errors import RunError


@dataclass(frozen=True)
class Segment:
    """The serialized model of a host partition, and the library that runs it."""

    model: bytes
    library: Literal["onnxruntime", "interpreter", "lists"]


def open_segment(segment: Segment, threads: int) -> Runner:
    """A function from all values so far to the segment's outputs."""
    if segment.library == "onnxruntime":
        return OrtSession(segment.model, threads)
    model = onnx.ModelProto.FromString(segment.model)
    if segment.library == "lists":
        return ListEvaluator(model)
    opsets = {domain_of(entry): entry.version for entry in model.opset_import}
    return Interpreter(model.graph, opsets, {}, threads)


class HostSession:
    def __init__(self, segment: Segment, threads: int) -> None:
        self._runner = open_segment(segment, threads)

    def run(self, values: dict[str, Any]) -> None:
        """Add the partition's results to `values`."""
        try:
            values.update(self._runner(values))
        except Exception as error:
            raise RunError(f"The host engine failed: {error}") from error
