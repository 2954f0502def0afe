"""Compiles a function of vectors into one of arrays, without the rest of the compiler."""

import ctypes

import numpy as np

from app.compiler.dtypes import BOOL
from app.engines.cpu.backend import Library, compile_module, host_target
from app.engines.cpu.emit.function import Module
from app.engines.cpu.emit.scalars import stored_element
from app.engines.cpu.emit.values import I64, POINTER, Type

_LANES = 8


def compile_elementwise(compute, dtypes, result):
    module = Module()
    function = module.function("apply", (I64, *[POINTER] * (len(dtypes) + 1)))
    count, target, *sources = function.parameters
    with function.loop(count, 0, _LANES) as start:
        values = []
        for source, dtype in zip(sources, dtypes, strict=True):
            element = stored_element(dtype)
            loaded = source.offset(start, element).load(Type(element, _LANES))
            values.append(loaded.differs(0) if dtype == BOOL else loaded)
        value = compute(*values)
        stored = value.convert("zext", "i8") if result == BOOL else value
        target.offset(start, stored_element(result)).store(stored)
    code = compile_module(module, host_target())

    def apply(*arrays):
        size = len(arrays[0])
        padded = [np.resize(array, size + _LANES) for array in arrays]
        output, library = np.empty(size + _LANES, result), Library(code, ["apply"])
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(arrays) + 2))
        native(library.addresses["apply"])(size, *(a.ctypes.data for a in (output, *padded)))
        library.close()
        return output[:size]

    return apply
