"""Compares a compiled graph with the host engine, and finds the first tensor that differs.

Making every tensor an output would undo the fusions under suspicion. So the search bisects: it
compiles the first k nodes as a model of their own, whose outputs are what the rest would read.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from app.compiler import source
from app.compiler.dtypes import Array
from app.compiler.options import CompileOptions
from app.engines.host.segments import build_segment
from app.engines.host.sessions import open_segment
from app.errors import LimitError, RunError
from app.runtime.comparison import Distance, distance, measure_sensitivities
from app.runtime.findings import Comparison, Verification
from app.runtime.hardware import Target
from app.runtime.jit import GraphSource, digest_of
from app.runtime.local import LocalGraph
from app.runtime.samples import sample_inputs, sample_shapes

_LARGEST_MESSAGE = 2**31 - 1
_LARGEST_EMBEDDED = 1 << 20
_PERTURBED_RUN_COUNT = 4


@dataclass(frozen=True)
class Bench:
    """Where and how the comparison runs."""

    folder: Path
    threads: int
    tolerance: float | None = None
    report: Callable[[float, str], None] = lambda fraction, stage: None
    target: Target | None = None


def verify(
    files: source.ModelFiles,
    options: CompileOptions,
    inputs: Mapping[str, Any] | None,
    bench: Bench,
) -> Verification:
    """With no `inputs`, it makes some up."""
    model = source.read_model(files)
    signature = source.read_signature(model)
    given = inputs or sample_inputs(signature, sample_shapes(signature, options))
    trial = _Trial(model, files, options, given, bench)
    bench.report(0.05, "comparing the outputs")
    outputs = trial.compare_whole()
    wrong = [each for each in outputs if not each.matches]
    return Verification(
        matches=not wrong,
        generated_inputs=not inputs,
        input_shapes={n: v.shape for n, v in given.items() if isinstance(v, np.ndarray)},
        outputs=tuple(outputs),
        first_difference=trial.first_difference(wrong) if wrong else None,
    )


def _for_the_host(
    original: onnx.ModelProto, files: source.ModelFiles, sent: Collection[str]
) -> tuple[bytes, dict[str, Any]]:
    """A message holds under 2 GiB, so large external weights become inputs, mapped from disk."""
    model, weights = onnx.ModelProto(), {}
    model.CopyFrom(original)
    graph, declared = model.graph, {value.name for value in original.graph.input}
    # Without its default value, an optional input that is sent is an ordinary input.
    for number, sparse in reversed(list(enumerate(graph.sparse_initializer))):
        if sparse.values.name in sent:
            del graph.sparse_initializer[number]
    for number, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in sent:
            del graph.initializer[number]
            continue
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        # ONNX Runtime takes inputs of NumPy's own types only.
        if dtype.isbuiltin == 1 and source.external_bytes(files, tensor).size > _LARGEST_EMBEDDED:
            weights[tensor.name] = np.require(source.read_tensor(files, tensor), requirements="A")
            if tensor.name not in declared:
                described = tensor.name, tensor.data_type, tensor.dims
                graph.input.append(helper.make_tensor_value_info(*described))
            del graph.initializer[number]
    external = [(t, source.external_bytes(files, t)) for t in source.external_tensors(model)]
    if model.ByteSize() + sum(data.size for _, data in external) > _LARGEST_MESSAGE:
        raise LimitError(
            "The host engine takes under 2 GiB of weights that lie in subgraphs or attributes, or "
            "are of a type that NumPy lacks, such as bfloat16."
        )
    for tensor, data in external:
        tensor.raw_data = data.tobytes()
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return model.SerializeToString(), weights


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in source.subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from _reads(inner)


class _Trial:
    def __init__(
        self,
        model: onnx.ModelProto,
        files: source.ModelFiles,
        options: CompileOptions,
        inputs: Mapping[str, Any],
        bench: Bench,
    ) -> None:
        self._model, self._options, self._inputs, self._bench = model, options, inputs, bench
        self._files, self._nodes = files, model.graph.node
        self._makers = {name: n for n, node in enumerate(self._nodes) for name in node.output}

    def compare_whole(self) -> list[Comparison]:
        actual = self._compiled_results(self._model)
        return self._compare(actual, *self._host_results(self._model))

    def first_difference(self, wrong: list[Comparison]) -> Comparison:
        agrees, differs = 0, len(self._nodes)
        steps = differs.bit_length()
        while differs - agrees > 1:
            left = (differs - agrees).bit_length() / steps
            stage = f"searching nodes {agrees} to {differs - 1}"
            self._bench.report(1 - 0.9 * left, stage)
            middle = (agrees + differs) // 2
            if found := [each for each in self._compare_first(middle) if not each.matches]:
                differs, wrong = middle, found
            else:
                agrees = middle
        return min(wrong, key=lambda each: self._makers.get(each.tensor, -1))

    def _compare_first(self, count: int) -> list[Comparison]:
        needed = {name for node in self._nodes[count:] for name in _reads(node)}
        needed.update(output.name for output in self._model.graph.output)
        live = [n for n, maker in self._makers.items() if n and maker < count and n in needed]
        part = onnx.ModelProto()
        part.CopyFrom(self._model)
        graph = part.graph
        del graph.node[count:], graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in live)
        results, sensitivities = self._host_results(part) if live else ({}, {})
        expected = {n: value for n, value in results.items() if isinstance(value, np.ndarray)}
        del graph.output[:]
        for name, value in expected.items():
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            graph.output.append(helper.make_tensor_value_info(name, element, None))
        if not expected:
            return []
        return self._compare(self._compiled_results(part), expected, sensitivities)

    def _host_results(self, model: onnx.ModelProto) -> tuple[dict[str, Any], dict[str, Array]]:
        """The expected outputs, and the sensitivity of their elements to the float inputs."""
        content, weights = _for_the_host(model, self._files, self._inputs)
        try:
            segment = build_segment(onnx.ModelProto.FromString(content))
            runner = open_segment(segment, self._bench.threads)
            outputs = runner({**weights, **self._inputs})
        except Exception as error:
            raise RunError(
                f"The host engine cannot run the model on these inputs: {error}"
            ) from error
        try:
            return outputs, measure_sensitivities(
                lambda inputs: runner(weights | inputs), self._inputs, outputs, _PERTURBED_RUN_COUNT
            )
        except Exception:  # a float input sets a size or an index, and so cannot be perturbed
            return outputs, {}

    def _compiled_results(self, model: onnx.ModelProto) -> list[dict[str, Any]]:
        """From the code that answers first, and then from what these shapes get once hot."""
        folder, content = self._bench.folder, model.SerializeToString()
        (path := folder / "model.onnx").write_bytes(content)
        files = replace(self._files, model=str(path), digest=digest_of(self._files.digest, content))
        part = GraphSource(files, self._options)
        with LocalGraph(
            part, folder / "cache", None, self._bench.threads, self._bench.target
        ) as graph:
            results = [graph.run(self._inputs)]
            if self._options.specialize:
                graph.settle()
                results.append(graph.run(self._inputs))
            return results

    def _compare(
        self,
        runs: list[dict[str, Any]],
        expected: dict[str, Any],
        sensitivities: Mapping[str, Array],
    ) -> list[Comparison]:
        comparisons = []
        for name, value in expected.items():
            distances: list[Distance] = [
                distance(results[name], value, self._bench.tolerance, sensitivities.get(name))
                for results in runs
            ]
            worst = max(distances, key=lambda each: each.rank)
            number = self._makers.get(name)
            node = None if number is None else self._nodes[number]
            comparisons.append(
                Comparison(
                    tensor=name,
                    node=(node.name or f"{node.op_type}_{number}") if node else None,
                    op_type=node.op_type if node else None,
                    variant="first" if worst is distances[0] else "specialized",
                    matches=worst.matches,
                    error=worst.error,
                    tolerance=worst.tolerance,
                    detail=worst.detail,
                )
            )
        return comparisons
