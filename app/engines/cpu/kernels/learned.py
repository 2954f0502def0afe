"""Tells weights that a shortcut may multiply from those that need plain sums.

Winograd's methods add values before they multiply them. With dense, learned weights that costs
about as much accuracy as a different order of summation would. With sparse, one-hot or integer
weights it would spoil results that plain sums get exactly right.
"""

import numpy as np

from app.compiler.dtypes import Array

_COARSE_BITS = 10
_MIN_REPEAT_COUNT = 8
_REPEAT_RATIO = 1.001


def looks_learned(columns: Array) -> bool:
    """For weights as [depth, columns]. A column of zeros only is exact either way."""
    sizes = np.abs(np.ascontiguousarray(columns.T))
    peaks = sizes.max(axis=1)
    if not (np.isfinite(peaks).all() and peaks.any()):
        return False
    sizes = sizes[peaks > 0] if not peaks.all() else sizes
    dense = np.count_nonzero(sizes, axis=1) > sizes.shape[1] // 2
    return bool((dense & ~is_coarse(sizes)).all())


def has_repeated_values(magnitudes: Array) -> Array:
    """Return for each row of `magnitudes` whether an eighth of it is nearly one non-zero value.

    Adding equal terms repeats the same rounding error, so such errors do not average out.
    """
    ordered = np.sort(magnitudes, axis=1)
    span = max(magnitudes.shape[1] // 8, _MIN_REPEAT_COUNT) - 1
    return np.asarray((ordered[:, span:] < _REPEAT_RATIO * ordered[:, :-span]).any(axis=1))


def is_coarse(sizes: Array) -> Array:
    """Scaled by a power of two, integers and their like stay on a grid."""
    sample = np.ldexp(sizes[:, :32], _COARSE_BITS - np.frexp(sizes.max(axis=1))[1][:, None])
    return np.asarray((sample == np.rint(sample)).all(axis=1))
