"""Each scalar operation and cast as a kernel of its own."""

import itertools

import numpy as np

from app.compiler.dtypes import BOOL, HALVES, NATIVE, is_float
from app.compiler.expressions import Apply, Load, Loop
from app.compiler.kernel import Kernel
from app.compiler.scalars import SCALARS
from app.compiler.sizes import symbol
from app.engines.cuda.kernels.base import Job
from app.engines.cuda.kernels.loops import elementwise
from tests.engines.cpu.emit.test_scalars import BINARY, OF_KIND, awkward


def cases(dtype):
    """Each operation's name, its awkward arguments, and the type of its result."""
    left, right = map(np.array, zip(*itertools.product(awkward(dtype), repeat=2), strict=True))
    for operation in sorted(() if dtype in HALVES else OF_KIND[dtype.kind]):
        arguments = [left, right] if operation in BINARY else [left]
        if operation in ("div", "fmod") and not is_float(dtype):
            arguments = [x[right != 0] for x in arguments]
        if operation.startswith("gelu"):  # the formula gives NaN there
            arguments = [left[left != -np.inf]]
        yield operation, arguments, BOOL if SCALARS[operation].predicate else dtype
    for result in NATIVE.values():
        x = awkward(dtype)
        if is_float(dtype) and result.kind in "iu":  # ONNX leaves the others undefined
            wide = x.astype(np.float64)
            x = x[(wide > np.iinfo(result).min - 1) & (wide < np.iinfo(result).max)]
        yield "cast", [x], result


def candidate_for(operation, arguments, result, target):
    loop = Loop(symbol("i0", 0), len(arguments[0]))
    types = (result, *(x.dtype for x in arguments))
    stored, *loads = (Load(dtype, (), (loop.variable,), n) for n, dtype in enumerate(types))
    kernel = Kernel(types, (loop,), stored, Apply(result, tuple(loads), (), operation), None, 1)
    return elementwise(kernel, Job(target, "fp32", int, is_measured=False))
