"""The error tolerance of `fp32`, and a cheap lower bound on the sum that it is relative to.

An output's error may be `TOLERANCE` times its sum of absolute terms, `sum(|x| * |w|)`. That sum
costs as much as the output itself. But for any threshold t, by the Cauchy-Schwarz inequality,

    sum(|x| * |w|) >= t * l1_norm(x) - l2_norm(x) * l2_norm(max(t - |w|, 0))

Divided by `l1_norm(x)`, the right side depends on x only through its density,
`l1_norm(x)**2 / (len(x) * l2_norm(x)**2)`: 1 if all magnitudes are equal, `1 / len(x)` if x is
one-hot. So the bound is tabulated for each filter at compile time, and looked up by density.
"""

import numpy as np

from app.compiler.dtypes import Array
from app.engines.cpu.emit.values import Value

TOLERANCE = 2e-5
UNIT_ROUNDOFF = 2.0**-24
ROUNDING_VARIANCE = 0.18
"""Of the relative error of one rounding, in units of `UNIT_ROUNDOFF**2`."""
MAX_BLOCK_STEPS = 288
"""Plain sums are added up in blocks, since n additions in a chain can lose `n * UNIT_ROUNDOFF`."""
DENSITY_LEVELS = 32
"""Four per octave, up to a density of 1. Level 0 also stands for every lower density."""

# A float32 shifted right is a logarithmic index, with a step for each mantissa bit that remains.
_LEVEL_SHIFT, _BIN_SHIFT = 21, 20
_FIRST_LEVEL = (int(np.float32(1).view(np.int32)) >> _LEVEL_SHIFT) - DENSITY_LEVELS
_FIRST_BIN = int(np.float32(2**-11).view(np.int32)) >> _BIN_SHIFT
_BIN_COUNT = 8 * 13
"""Eight per octave, for magnitudes from 2**-11 to 4."""


def compute_density_level(density: Value) -> Value:
    """Return the i32 table index for `density`. It is in range even for NaN."""
    level = (density.as_type(density.type.of("i32")) >> _LEVEL_SHIFT) - _FIRST_LEVEL
    return level.at_least(0).at_most(DENSITY_LEVELS - 1)


def compute_term_counts(length: int) -> Array:
    """Return the smallest `l1_norm(x)**2 / l2_norm(x)**2` at each level, for `length` terms."""
    term_counts = _compute_edges(_FIRST_LEVEL, DENSITY_LEVELS, _LEVEL_SHIFT) * length
    term_counts[0] = 1
    return term_counts


def compute_histograms(weights: Array) -> Array:
    """Return [..., bin]: histograms of `|weights|` along the last axis, for weights of about 1."""
    bins = (
        np.abs(weights, dtype=np.float32, order="C").view(np.int32).reshape(-1, weights.shape[-1])
    )
    bins >>= _BIN_SHIFT
    bins.clip(_FIRST_BIN, _FIRST_BIN + _BIN_COUNT - 1, out=bins)
    starts = np.arange(len(bins))[:, None] * _BIN_COUNT - _FIRST_BIN
    counts = np.bincount((bins + starts).ravel(), minlength=len(bins) * _BIN_COUNT)
    return counts.reshape(*weights.shape[:-1], _BIN_COUNT).astype(np.float32)


def tabulate_lower_bounds(histograms: Array, length: int) -> Array:
    """Return [level, ...]: lower bounds on `sum(|x| * |w|) / l1_norm(x)`.

    Each weight counts as the lower edge of its bin. Densities are relative to `length` terms.
    """
    edges = _compute_edges(_FIRST_BIN, _BIN_COUNT, _BIN_SHIFT)
    edges[0], term_counts = 0, compute_term_counts(length)
    thresholds = edges[::2, None]
    squared_deficits = np.square(np.maximum(thresholds - edges, 0))
    deficits = np.sqrt(squared_deficits @ histograms.reshape(-1, _BIN_COUNT).T)
    bounds = [(thresholds - deficits / np.sqrt(count)).max(axis=0) for count in term_counts]
    return np.reshape(bounds, (DENSITY_LEVELS, *histograms.shape[:-1]))


def _compute_edges(first: int, count: int, shift: int) -> Array:
    """Return the smallest float32 of each of `count` logarithmic indices from `first` on."""
    return (np.arange(first, first + count, dtype=np.int32) << shift).view(np.float32)
