"""Random graphs with their requests, and the check of Graphkiln's answers to them."""

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from app.compiler.dtypes import is_float
from app.errors import InputError, RunError
from tests.compiler.differential import arithmetic, layers, moves
from tests.compiler.differential.draft import DTYPES, FLOAT32, REQUESTS, Draft, RejectedError
from tests.compiler.differential.guarded import guard, share_all_work
from tests.engines.cuda.running import gpu_or_interpreter, on_gpu, spoil_scratch
from tests.oracle import assert_within, build, compiled

_STEPS = arithmetic.STEPS | moves.STEPS | layers.STEPS
_SLACK = 10
"""How many times its estimated rounding error a float may be off."""


@dataclass(frozen=True)
class Case:
    seed: int
    kind: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    lanes: int
    specializes: bool
    dtypes: dict
    """The declared type of each tensor, by name."""

    def request(self, number):
        request = {x.name: x.arrays[number].astype(self.dtypes[x.name]) for x in self.inputs}
        for array in request.values():
            array.flags.writeable = False
        return request

    def __repr__(self):
        shapes = {x.name: [array.shape for array in x.arrays] for x in self.inputs}
        graph = helper.make_graph(self.model.graph.node, "g", self.model.graph.input, [])
        for tensor in self.model.graph.initializer:
            if np.prod(tensor.dims) <= 8:
                graph.initializer.append(tensor)
            else:
                shapes[tensor.name] = tensor.dims
        return (
            f"{self.kind} seed {self.seed}, opset {self.model.opset_import[0].version}, "
            f"{self.lanes} lanes\n"
            f"{onnx.printer.to_text(graph)}\n{shapes} -> {[y.name for y in self.outputs]}"
        )


def random_case(seed, kind="plain"):
    d = Draft(seed, kind)
    dtype = FLOAT32 if d.chance(0.75) else d.pick(*DTYPES)
    shape = d.shape(d.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5))
    if len(shape) > 2 and d.chance(0.5):  # a convolution needs a fixed number of channels
        shape[1] = shape[1][:1] * REQUESTS
    results = []
    with contextlib.suppress(RejectedError):
        results.append(layers.wide_layer(d) if d.chance(0.04) else d.input(shape, dtype))
    results = results or [d.input([], dtype)]
    wanted = d.pick(1, 1, 2, 2, 2, 3, 3, 3, 4, 5, 8)
    for _ in range(12 * wanted):
        (step,) = d.random.choices(list(_STEPS), list(_STEPS.values()))
        with contextlib.suppress(RejectedError):
            y = step(d, results[-1] if d.chance(0.85) else d.pick(*results))
            results += [y] if any(array.size for array in y.arrays) or d.chance(0.2) else []
        if len(results) > wanted:
            break
    read = {name for node in d.nodes for name in node.input}
    outputs = [results[-1], *(y for y in results if y.name not in read)]
    outputs += [d.pick(*d.tensors) for _ in range(d.pick(0, 0, 0, 1, 2))]
    return _case(d, seed, kind, list(dict.fromkeys(outputs)))


def _case(d, seed, kind, outputs):
    """Without the nodes and inputs that rejected steps left behind."""
    needed, nodes = {y.name for y in outputs}, []
    for node in reversed(d.nodes):
        if needed.intersection(node.output):
            nodes.insert(0, node)
            needed.update(node.input)
    dtypes = {x.name: x.dtype for x in d.tensors}
    if d.half is not None:
        dtypes |= {x.name: d.half for x in d.tensors if x.dtype == FLOAT32 and not x.is_parameter}
        for node in nodes:
            _retype_node(node, d.half)
    declared = {n: (dtypes[n], shape) for n, (_, shape) in d.declared.items() if n in needed}
    weights = {n: array.astype(dtypes[n]) for n, array in d.weights.items() if n in needed}
    model = build(nodes, declared, [], weights, d.opset)
    for y in outputs:
        element = helper.np_dtype_to_tensor_dtype(dtypes[y.name])
        model.graph.output.append(helper.make_tensor_value_info(y.name, element, None))
    inputs = [x for x in d.inputs if x.name in needed]
    return Case(seed, kind, model, inputs, outputs, d.pick(4, 4, 8, 8, 16), d.chance(0.2), dtypes)


def _retype_node(node, half):
    """Make a node that gives float32 by an attribute give `half` instead."""
    if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
        node.attribute[0].i = helper.np_dtype_to_tensor_dtype(half)
    elif node.op_type == "ConstantOfShape":
        zero = numpy_helper.from_array(np.zeros(1, half))
        node.attribute.append(helper.make_attribute("value", zero))


@contextlib.contextmanager
def on_guarded_cpu(case):
    with compiled(case.model, lanes=case.lanes) as graph:
        guard(graph.device)
        if case.seed % 3 == 0:
            share_all_work(graph.device)
        yield graph


@contextlib.contextmanager
def on_guarded_gpu(case):
    with gpu_or_interpreter(), on_gpu(case.model, processors=1 + case.seed % 3 * 4) as graph:
        spoil_scratch(graph.device)
        yield graph


def check_case(case, opened=on_guarded_cpu):
    with opened(case) as graph:
        answers = []  # kept, so that no run finds the right answer in recycled memory
        for number in range(REQUESTS):
            answers.append(graph.run(case.request(number)))
            _compare(case, number, answers[-1], "alone")
            for leg in graph.legs():
                leg.plan.check(leg.sizes)
        if graph.program.batchable:
            _check_batched(case, graph)
        if case.specializes:
            graph.run(case.request(0))
            graph.settle()
            _compare(case, 0, graph.run(case.request(0)), "specialised")


def _check_batched(case, graph):
    own = case.request(1)
    rows = {len(array) for array in own.values()}
    if len(rows) > 1 or 0 in rows:
        return
    stacked = {name: np.concatenate([_other(x), x]) for name, x in own.items()}
    with contextlib.suppress(InputError, RunError):  # the server then runs each one alone
        graph.run(stacked)
        results = graph.program.run(stacked, batched=True)
        _compare(case, 1, {name: y[len(y) // 2 :] for name, y in results.items()}, "batched")


def _other(array):
    return array[::-1] * array.dtype.type(-0.7) if is_float(array.dtype) else array[::-1]


def _compare(case, number, results, how):
    for y in case.outputs:
        actual, expected = results[y.name], y.arrays[number]
        subject = f"{y.name} of request {number}, {how}"
        actual_type = actual.dtype, actual.shape
        expected_type = case.dtypes[y.name], expected.shape
        assert actual_type == expected_type, f"{subject} is {actual_type}, not {expected_type}"
        bound = _SLACK * y.errors[number] if y.errors else 0
        if actual.dtype != expected.dtype:
            assert_within(actual, _find_nearest_rounding(actual, expected, bound), 0, subject)
        elif y.errors:
            assert_within(actual, expected, bound, subject)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=subject)


def _find_nearest_rounding(actual, expected, bound):
    """The values nearest to `actual` that a number within `bound` of `expected` can round to."""
    with np.errstate(over="ignore"):
        low, high = (
            np.asarray(expected + sign * bound, FLOAT32).astype(actual.dtype).astype(FLOAT32)
            for sign in (-1, 1)
        )
    return np.asarray(np.minimum(np.fmax(actual.astype(FLOAT32), low), high))
