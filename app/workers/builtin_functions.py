"""The functions that every flow may use."""

from collections.abc import Iterator

import numpy as np

Arrays = dict[str, np.ndarray]


class Split:
    """Cuts each input along an axis, into pieces of `size` or into so many `parts`."""

    def __init__(self, axis: int, size: int | None, parts: int | None) -> None:
        self._axis, self._size, self._parts = axis, size or 1, parts

    def __call__(self, /, **inputs: np.ndarray) -> Iterator[Arrays]:
        lengths = {name: array.shape[self._axis] for name, array in inputs.items()}
        length, *others = set(lengths.values())
        if others:
            raise ValueError(f"the inputs differ in length along axis {self._axis}: {lengths}")
        count = min(self._parts, length) if self._parts else -(-length // self._size)
        for index in range(max(count, 1)):
            if self._parts and length:
                part = slice(index * length // count, (index + 1) * length // count)
            else:
                part = slice(index * self._size, (index + 1) * self._size)
            yield {
                name: array[(slice(None),) * (self._axis % array.ndim) + (part,)]
                for name, array in inputs.items()
            }


class Merge:
    """Concatenates all the messages of a transaction along an axis."""

    def __init__(self, axis: int) -> None:
        self._axis = axis

    def __call__(self, /, **inputs: list[np.ndarray]) -> Arrays:
        return {name: np.concatenate(parts, self._axis) for name, parts in inputs.items()}


class Tokenizer:
    """A Hugging Face tokenizer.json. Texts are padded to the longest of their message."""

    def __init__(self, tokenizer: str, max_length: int | None, special_tokens: bool) -> None:
        from app.text import tokenization

        self._tokenizer = tokenization.Tokenizer(tokenizer, max_length, special_tokens)

    def __call__(self, text: np.ndarray) -> Arrays:
        return self._tokenizer.encode_batch(text.tolist())


BUILT_IN: dict[str, type] = {"split": Split, "merge": Merge, "tokenizer": Tokenizer}
