"""In the executor: the values of variables, and each sequence's own state."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from app import system
from app.compiler.dtypes import Array
from app.errors import NotFoundError
from app.integrity import read_verified_into
from app.runtime.budget import Budget
from app.workers.tensors import element_type
from app.workers.wiring import SEQUENCE_LOST, SequenceStep, StoredValue


@dataclass(slots=True)
class SequenceValue:
    """One variable's value in one sequence."""

    array: Array | None = None
    """None until a run has written it."""


State = dict[str, SequenceValue]
"""By variable."""


class States:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._files: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        self._values: dict[int, SequenceValue] = {}

    def stored(self, value: StoredValue) -> Array:
        """A file is read once, for as long as any program keeps an array over its content."""
        dtype = element_type(value.dtype)
        size = math.prod(value.shape) * dtype.itemsize
        if not size:
            return np.empty(value.shape, dtype)
        content = self._files.get(value.path)
        if content is None:
            self._budget.check(size, f"The variable {value.variable!r}")
            content = self._budget.hold(size, lambda: _load_variable(value, size))
            self._files[value.path] = content
        return content.view(dtype).reshape(value.shape)

    def enter(self, step: SequenceStep) -> State | None:
        """Called as a run arrives, so that an `end` which follows it is never overtaken.

        Returns None if this process lacks any of the values.
        """
        for variable in step.writes.values() if step.starts else ():
            self._values[step.handles[variable]] = SequenceValue()
        try:
            return {variable: self._values[handle] for variable, handle in step.handles.items()}
        except KeyError:
            return None

    def end(self, handle: int) -> None:
        self._values.pop(handle, None)

    def advance(self, state: State, values: Mapping[str, Array]) -> None:
        """Change all of these variables, or none."""
        kept = {name: self._kept(array) for name, array in values.items()}
        for name, array in kept.items():
            state[name].array = array

    def _kept(self, array: Array) -> Array:
        return self._budget.hold(array.nbytes, array.view)


def lost() -> NotFoundError:
    return NotFoundError(
        "The sequence's state was lost with its executor or its node. Start it again.",
        SEQUENCE_LOST,
    )


def _load_variable(value: StoredValue, size: int) -> Array:
    """Return a verified copy. A mapping of the file would show damage that comes later."""
    content = np.frombuffer(system.map_memory(size), np.uint8)
    read_verified_into(Path(value.path), f"the variable {value.variable!r}", content.data)
    content.flags.writeable = False
    return content
