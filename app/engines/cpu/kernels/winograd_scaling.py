"""Scales the filters and channels of a Winograd convolution, which makes its guard's bounds tight.

Scaling changes no relative error. Without it the largest channel would dominate every norm.
"""

import numpy as np

from app.compiler.dtypes import Array

_SCALE_RANGE = (2.0**-60, 2.0**60)
_IGNORED_CHANNEL_RATIO = 1 / 32


def balance_weights(weights: Array) -> tuple[Array, Array, Array]:
    """Factor `weights` into weights of about 1, filter scales and channel scales.

    Weights are [filter, tap row, tap column, channel].
    """
    energies = np.einsum("fijc,fijc->fc", weights, weights, dtype=np.float64) / 9
    channel_scales = np.ones(weights.shape[-1])
    for _ in range(3):
        filter_energies = (energies / np.square(channel_scales)).mean(axis=1)
        nonzero = filter_energies > 0
        relative = energies[nonzero] / filter_energies[nonzero, None]
        # The median suits most filters, and the mean limits the norms of the others.
        squares = np.maximum(np.median(relative, axis=0), relative.mean(axis=0) / 8)
        channel_scales = np.sqrt(squares).clip(*_SCALE_RANGE).astype(np.float32).astype(np.float64)
    filter_scales = np.sqrt(filter_energies).clip(np.finfo(np.float32).tiny).astype(np.float32)
    balanced = weights / np.outer(filter_scales, channel_scales)[:, None, None]
    return balanced, filter_scales, channel_scales.astype(np.float32)


def select_counted_channels(balanced: Array) -> Array:
    """Return a mask of the channels that the tabulated lower bound counts.

    Trained networks have dead channels, with zero inputs and tiny weights. The bound would have to
    assume that the inputs meet those weights, so it leaves out their terms.
    """
    magnitudes = np.abs(balanced).mean(axis=(1, 2))
    quartiles = np.quantile(magnitudes[magnitudes.any(axis=1)], 0.25, axis=0)
    counted = quartiles > _IGNORED_CHANNEL_RATIO
    return np.asarray(counted | (counted.mean() < 0.25))
