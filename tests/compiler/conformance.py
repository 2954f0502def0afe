"""Runs the node test cases of the `onnx` package through the compiler and the runtime."""

import argparse
import contextlib
import functools
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from app.errors import GraphkilnError
from tests.engines.cuda import running
from tests.oracle import compiled

MODES = {
    "declared": "inputs come with the request, in the shapes that the case declares",
    "symbolic": "inputs come with the request, and the model declares none of their sizes",
    "constant": "inputs are initializers, so constant folding computes what it can",
}

EXCEPTIONS = {
    "test_bernoulli.*|test_training_dropout(_default)?(_mask)?": (
        "The result is random, and the case expects the numbers of NumPy's generator."
    ),
    "test_logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?": (
        "The model spells out `log(sum(exp(x)))`, whose sum rounds to 1, and the case expects "
        "the exact logarithm. The same cases with a LogSoftmax node pass."
    ),
    "test_attention_4d_causal_fp16_expanded": (
        "2 of 192 results differ by two float16 steps, which is just over the tolerance."
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The case counts the part of a last window that hangs over the padded input. "
        "Like ONNX Runtime, Graphkiln does not."
    ),
}
"""Why the cases whose names match each pattern cannot pass."""


@dataclass(frozen=True)
class Outcome:
    kind: str
    """The engines that passed it ("native" or "host"), or "refused", "wrong" or "crashed"."""
    detail: str = ""

    @property
    def passed(self):
        return self.kind in ("native", "host")


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(), key=lambda case: case.name)


def excuse(case):
    return next((why for name, why in EXCEPTIONS.items() if re.fullmatch(name, case.name)), None)


def has_protocol_types(case):
    """Whether the inference protocol can carry all of its inputs and outputs."""
    values = (*case.model.graph.input, *case.model.graph.output)
    return all(value.type.tensor_type.elem_type in (*range(1, 14), 16) for value in values)


def run_case(case, mode="declared", target=None):
    ((inputs, expected),) = case.data_sets
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    request = {spec.name: _value(x) for spec, x in zip(model.graph.input, inputs, strict=True)}
    for spec in model.graph.input:
        if mode == "symbolic":
            for dimension in spec.type.tensor_type.shape.dim:
                dimension.Clear()
        elif mode == "constant" and spec.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(request[spec.name], spec.name))
            del request[spec.name]
    try:
        with compiled(model, threads=1, target=target) as graph:
            results = graph.run(request)
            on_host = graph.program.summary().host_nodes
    except GraphkilnError as error:
        return Outcome("refused", error.detail)
    except Exception as error:
        return Outcome("crashed", repr(error))
    try:
        for output, wanted in zip(model.graph.output, map(_value, expected), strict=True):
            pair = (v if isinstance(wanted, list) else [v] for v in (wanted, results[output.name]))
            Runner.assert_similar_outputs(*pair, case.rtol, case.atol)
    except (AssertionError, AttributeError, TypeError) as error:
        return Outcome("wrong", str(error))
    reasons = dict.fromkeys(f"{node.op_type}: {node.reason}" for node in on_host)
    return Outcome("host" if on_host else "native", "; ".join(reasons))


def _value(given):
    if isinstance(given, list):
        return list(map(_value, given))
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    if isinstance(given, np.ndarray | np.generic):
        return np.asarray(given, object if given.dtype.kind == "U" else None)
    return given


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only names that match")
    parser.add_argument("--mode", choices=MODES, default="declared")
    parser.add_argument("--verbose", action="store_true", help="say why nodes ran on the host")
    parser.add_argument("--cuda", action="store_true", help="on a GPU, or its interpreter")
    arguments = parser.parse_args()
    counts, unexplained = {"protocol types": Counter(), "other types": Counter()}, 0
    for case in (case for case in cases() if re.search(arguments.pattern, case.name)):
        with running.gpu_or_interpreter() if arguments.cuda else contextlib.nullcontext():
            outcome = run_case(case, arguments.mode, running.target() if arguments.cuda else None)
        counts["protocol types" if has_protocol_types(case) else "other types"][outcome.kind] += 1
        unexplained += not outcome.passed and not excuse(case)
        if not outcome.passed or (arguments.verbose and outcome.detail):
            detail = excuse(case) or " ".join(outcome.detail.split())[:400]
            print(f"{outcome.kind} {case.name}: {detail}", flush=True)
    for group, count in counts.items():
        print(f"{count.total()} cases with {group}: {dict(count.most_common())}")
    sys.exit(f"{unexplained} failed for no listed reason" if unexplained else 0)


if __name__ == "__main__":
    main()
