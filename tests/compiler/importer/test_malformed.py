"""A model that is not valid gets an error that names the cause, and never crashes the compiler."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper, numpy_helper

from app.errors import GraphkilnError, ModelError
from tests.compiler.differential.cases import random_case
from tests.compiler.differential.guarded import guard
from tests.oracle import compiled, normal, parse, single

WEIGHTS = {
    "vast": np.int64([2**40, 2**40]),
    **{"w": normal(4, 5), "filters": normal(2, 4, 3), "pair": normal(2), "whole": np.int64([1, 1])},
    **{"seven": np.int64([7]), "zero": np.int64([0]), "twice": np.int64([-1, -1])},
}

FAULTS = {
    "y = Relu(z)": "reads 'z', which nothing produces",
    "z = Relu(x)": "No node produces the output 'y'",
    "y = Relu(x)  y = Abs(x)": "'y', which is already defined",
    "a = Relu(y)  y = Relu(a)": "cycle",
    "y = Frobnicate(x)": "Frobnicate",
    "y = com.example.Relu(x)": "com.example",
    "y = Add(x)": "Add .* inputs is 1, and must be at least 2",
    "y = Relu(x, x)": "inputs is 2, and must be at most 1",
    "y, z = Relu(x)": "outputs is 2",
    'y = Gather(x, "")': "input 'indices' is missing",
    "y = Cast(x)": "attribute 'to' is missing",
    "y = Cast<to=999>(x)": "Cast",
    'y = Softmax<axis="last">(x)': "'axis' must be INT, but is STRING",
    "y = Relu<slope=2>(x)": "slope",
    "y = And(x, x)": "input 'A' cannot be float32",
    "y = Add(x, whole)": "one type, not float32 and int64",
    "y = Reshape(x, pair)": "'shape' cannot be float32",
    "y = Add(x, pair)": "sizes 3 and 2 do not broadcast",
    "y = MatMul(x, w)": "inner sizes 3 and 4 differ",
    "y = Gemm(x, w)": "3 and 2 axes",
    "y = Reshape(x, seven)": "6 elements cannot be reshaped to 7",
    "y = Reshape(x, twice)": "more than one size is -1",
    "y = ConstantOfShape(vast)": "no memory can hold its result",
    "y = Conv(x, filters)": "2 channels, the weights need 4",
    "y = Gather(x, seven)": "index 7 is outside an axis of size 1",
    "y = Slice(x, zero, seven, zero, zero)": "a step is 0",
    "y = Clip(x, pair)": "2 values are given for a scalar",
    "y = Split<axis=1>(x, whole)": "2 lengths are given for 1 outputs",
    "y = Softmax<axis=3>(x)": "axis",
    "y = Transpose<perm=[0, 0, 1]>(x)": "perm",
    'y = MaxPool<kernel_shape=[2], auto_pad="SAME">(x)': "auto_pad is 'SAME'",
    "y = Conv<kernel_shape=[2]>(x, filters)": "kernel_shape is not that of the weights",
    "y = MaxPool<kernel_shape=[9]>(x)": "too small for a window of 9",
    "y = MaxPool<kernel_shape=[2], strides=[0]>(x)": "stride",
}


@pytest.mark.parametrize("body", FAULTS)
def test_the_error_names_the_cause(body):
    model = parse(f"g (float[1, 2, 3] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    with pytest.raises(ModelError, match=f"(?is){FAULTS[body]}"), compiled(model):
        pass


@pytest.mark.parametrize(("dims", "index", "cause"), [([2], 5, "malformed"), ([2**40], 0, "limit")])
def test_a_bad_sparse_weight_is_named(dims, index, cause):
    model = parse("g (float[1] x) => (float[] y) { y = Add(x, s) }")
    values, indices = (
        numpy_helper.from_array(normal(1), "s"),
        numpy_helper.from_array(np.int64([index])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
    with pytest.raises(ModelError, match=f"'s' .*{cause}"), compiled(model):
        pass


def damage(model, rng):
    """Changes one attribute, input, constant or operator."""
    node, number = rng.choice(model.graph.node), rng.choice([-100, -3, -1, 0, 1, 2, 5, 100])
    names = [value.name for value in (*model.graph.input, *model.graph.initializer)]
    integers = [t for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT64]
    kind = rng.randrange(5)
    if kind < 2 and node.attribute:
        attribute = rng.choice(node.attribute)
        if attribute.type == AttributeProto.INTS:
            attribute.ints[:] = [*attribute.ints[: rng.choice([-1, -1, 0, 9])], number]
        elif attribute.type == AttributeProto.INT:
            attribute.i = number
        else:
            attribute.s = b"other"
    elif kind < 3 and integers:
        tensor = rng.choice(integers)
        values = np.append(numpy_helper.to_array(tensor).ravel()[: rng.choice([-1, -1, 9])], number)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    elif kind == 3:
        node.op_type = rng.choice(model.graph.node).op_type
    else:
        node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])


def run_damaged(seed):
    case, rng = random_case(seed), random.Random(seed)
    if case.model.graph.node:
        damage(case.model, rng)
    with contextlib.suppress(GraphkilnError), compiled(case.model, lanes=4) as graph:
        guard(graph.device)
        return graph.run(case.request(0))
    return None


def test_a_damaged_random_graph_runs_or_is_refused():
    refused = [run_damaged(seed) is None for seed in range(60)]
    assert 15 < sum(refused) < 55


def test_an_output_whose_type_cannot_be_inferred_is_refused():
    model, _ = single("Reshape", normal(2))
    with pytest.raises(ModelError, match=r"cannot be inferred.*Reshape"), compiled(model):
        pass
