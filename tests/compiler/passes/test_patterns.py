"""Each spelled-out pattern is rewritten and a near miss is not. Both get the right answer."""

import numpy as np
import pytest

from tests.oracle import check, normal, parse

CONSTANTS = {
    **{"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "tiny": 1e-5},
    **{"root2": 2**0.5, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5},
}
WEIGHTS = {
    **{name: np.float32(value) for name, value in CONSTANTS.items()},
    **{"last": np.int64([-1]), "rows": np.int64([2]), "sides": np.int64([0, 0, 1, 2] * 2)},
    **{"filters": normal(4, 4, 3, 3), "matrix": normal(6, 6), "vector": normal(6)},
    **{"channels": normal(4, 1, 1), "mask": normal(6, 6, seed=1)},
}

GELU = "a = Div(x, root2)  e = Erf(a)  s = Add(e, one)  p = Mul(x, s)  y = Mul(p, half)"
TANH_GELU = """c = Pow(x, three)  m = Mul(cubic, c)  a = Add(x, m)  u = Mul(a, slope)  t = Tanh(u)
    s = Add(one, t)  h = Mul(half, x)  y = Mul(h, s)"""
LAYER_NORM = """m = ReduceMean(x, last)  d = Sub(x, m)  q = Pow(d, two)  v = ReduceMean(q, last)
    e = Add(v, tiny)  r = Sqrt(e)  y = Div(d, r)"""
RMS_NORM = """q = Mul(x, x)  v = ReduceMean(q, last)  e = Add(v, tiny)  r = Sqrt(e)
    i = Reciprocal(r)  y = Mul(x, i)"""
SOFTMAX = "m = ReduceMax(x, last)  d = Sub(x, m)  e = Exp(d)  s = ReduceSum(e, last)  y = Div(e, s)"
ATTENTION = """k = Transpose<perm=[0, 1, 3, 2]>(x)  p = MatMul(x, k)  s = Mul(p, half)
    m = Add(s, mask)  w = Softmax(m)  y = MatMul(w, x)"""
SCALED_CONVOLUTION = "c = Conv(x, filters)  y = Mul(c, channels)"
PADDED_CONVOLUTION = "p = Pad(x, sides, zero)  y = Conv(p, filters)"

PATTERNS = {
    "recognize_gelu": [GELU, TANH_GELU, GELU.replace("Mul(p, half)", "Div(p, two)")],
    "recognize_normalization": [LAYER_NORM, RMS_NORM, SOFTMAX],
    "recognize_attention": [
        ATTENTION,
        ATTENTION.replace("w = Softmax(m)", "v = Softmax(m) n = IsNaN(v) w = Where(n, zero, v)"),
        "y = Attention(x, x, x)",
        "y = Attention<is_causal=1>(x, x, x)",
        "y = Attention(x, x, x, mask)",
    ],
    "fold_batch_norm": [SCALED_CONVOLUTION, "p = MatMul(x, matrix)  y = Mul(p, vector)"],
    "simplify": [PADDED_CONVOLUTION, "r = Relu(x)  y = Mul(r, one)"],
}
NEAR_MISSES = {
    "recognize_gelu": [
        GELU.replace("root2", "two"),
        GELU.replace("Mul(x, s)", "Mul(a, s)"),
        GELU.replace("Erf", "Tanh"),
        TANH_GELU.replace("three", "two"),
    ],
    "recognize_normalization": [
        LAYER_NORM.replace("Div(d, r)", "Div(x, r)"),
        LAYER_NORM.replace("ReduceMean(q", "ReduceSum(q"),
        RMS_NORM.replace("Sqrt", "Abs"),
        SOFTMAX.replace("ReduceSum(e, last)", "ReduceSum(e, rows)"),
        SOFTMAX.replace("s = ReduceSum(e", "n = Abs(d)  s = ReduceSum(n"),
    ],
    "recognize_attention": [
        ATTENTION.replace("Softmax", "Softmax<axis=2>"),
        ATTENTION.replace("Softmax", "Sigmoid"),
        ATTENTION.replace("MatMul(w, x)", "MatMul(x, w)"),
        ATTENTION.replace("y = MatMul(w, x)", "o = MatMul(w, x)  y = Add(o, w)"),
    ],
    "fold_batch_norm": [
        SCALED_CONVOLUTION.replace("y = Mul(c,", "r = Relu(c)  y = Mul(r,"),
        "p = MatMul(x, matrix)  y = Mul(p, channels)",
        "p = MatMul(x, matrix)  s = Mul(p, vector)  y = Add(s, p)",
    ],
    "simplify": [PADDED_CONVOLUTION.replace("zero", "one"), "r = Relu(x)  y = Div(one, r)"],
}


def rewrites(name, body):
    model = parse(f"g (float[N, 4, 6, 6] x) => (float[] y) {{ {body} }}", 23, **WEIGHTS)
    summary = check(model, {"x": normal(2, 4, 6, 6)}, specialized=False, cancels=True)
    return sum(report.rewrites for report in summary.passes if report.name == name)


def listed(table):
    return [
        pytest.param(name, body, id=f"{name}-{number}")
        for name, bodies in table.items()
        for number, body in enumerate(bodies)
    ]


@pytest.mark.parametrize(("name", "body"), listed(PATTERNS))
def test_the_pattern_is_rewritten(name, body):
    assert rewrites(name, body) == 1


@pytest.mark.parametrize(("name", "body"), listed(NEAR_MISSES))
def test_a_near_miss_is_left_alone(name, body):
    assert rewrites(name, body) == 0
