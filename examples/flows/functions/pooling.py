"""Turns a sentence encoder's token vectors into one vector for each sentence."""

import numpy as np


def normalized_mean(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The mean of the tokens that are not padding, scaled to length 1."""
    total: np.ndarray = np.einsum("btd,bt->bd", hidden, mask.astype(np.float32))
    length: np.ndarray = np.linalg.norm(total, axis=1, keepdims=True)
    return total / np.maximum(length, 1e-12)
