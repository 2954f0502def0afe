"""Window functions, and the short-time Fourier transform as a strided convolution."""

import numpy as np

from app.compiler.builder import Builder, UnsupportedError
from app.compiler.dtypes import FLOAT64
from app.compiler.graph import Node
from app.compiler.guards import at_least
from app.compiler.importer.operators.constants import checked_shape
from app.compiler.importer.registry import Call, native_dtype, operator
from app.compiler.primitives.windows import Convolution, Geometry

_LONGEST_FRAME = 2048
"""The basis grows with the square of this, and beyond it a fast transform is cheaper."""

_COSINE_COEFFICIENTS = {
    "HannWindow": (0.5, 0.5, 0.0),
    "HammingWindow": (25 / 46, 21 / 46, 0.0),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


@operator(*_COSINE_COEFFICIENTS, computes=False)
def cosine_window(b: Builder, call: Call) -> Node:
    """`a0 - a1 * cos(t) + a2 * cos(2 * t)`. ONNX's definition has only float32's precision."""
    (size,) = checked_shape(b, call.sizes(0))
    period = b.size(size if call.get("periodic") else size - 1, FLOAT64)
    angles = b.map("div", b.map("mul", b.cast(b.iota(size), FLOAT64), 2 * np.pi), period)
    a0, a1, a2 = _COSINE_COEFFICIENTS[call.op_type]
    a0, a1 = call.get("alpha", a0), call.get("beta", a1)  # HammingWindow has these from opset 29
    even = b.map("add", b.map("mul", b.map("cos", b.map("mul", angles, 2)), a2), a0)
    window = b.map("sub", even, b.map("mul", b.map("cos", angles), a1))
    return b.cast(window, native_dtype(call.get("output_datatype")))


@operator("STFT", unless=f"a frame is longer than {_LONGEST_FRAME:,}")
def short_time_transform(b: Builder, call: Call) -> Node:
    signal, window = call[0], call.optional(2)
    if signal.rank == 2:  # exporters leave out the last axis of a real signal
        signal = b.reshape(signal, (*signal.shape, 1))
    batch, samples, parts = signal.shape
    (step,) = call.integers(1) or []
    (length,) = call.integers(3) or [call.ports.fix(call[2].shape[0])]
    if length > _LONGEST_FRAME:
        raise UnsupportedError(f"a frame is longer than {_LONGEST_FRAME:,}")
    if min(step, length) < 1 or (window and call.ports.fix(window.shape[0]) != length):
        raise ValueError("the step, the frame and the window do not fit each other")
    b.sizes.require("a signal of {} samples has no frame of {}", at_least(samples, length))
    bins, frames = (
        length // 2 + 1 if call.get("onesided") else length,
        (samples - length) // step + 1,
    )
    angles = -2 * np.pi / length * (np.outer(np.arange(bins), np.arange(length)) % length)
    # Rounding makes the zeros exact: their sign would otherwise flip the phase of a real bin.
    cosines, sines = (np.round(wave(angles), 15) for wave in (np.cos, np.sin))
    basis = np.array([[cosines, -sines], [sines, cosines]])[:, : call.ports.fix(parts)]
    weights = b.constant(
        np.moveaxis(basis, 2, 0).reshape(2 * bins, -1, length).astype(signal.dtype)
    )
    geometry = Geometry((length,), (step,), (1,), (0,), (frames,))
    filters = b.map("mul", weights, window) if window else weights
    spectra = b.add(Convolution(1, geometry), b.move_axis(signal, 2, 1), filters)
    return b.reshape(b.move_axis(spectra, 1, 2), (batch, frames, bins, 2))
