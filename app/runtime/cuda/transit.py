"""What crosses to the GPU and back for one run, laid out so that each way is one copy."""

from collections.abc import Sequence

import numpy as np

from app.compiler.dtypes import Array
from app.compiler.plan import Memory, Plan
from app.engines.cuda.images import RECORD_WORDS

_ALIGNMENT = 256


class Transit:
    """The inputs, then the error records, then the outputs. The records go both ways."""

    def __init__(
        self, plan: Plan, sizes: Sequence[int], nodes: Sequence[Sequence[int]], is_main: bool
    ) -> None:
        """`nodes` has, for each kernel, the node to blame for each of its records."""
        self.bytes = 0
        self.starts: dict[int, int] = {}
        """By buffer."""
        buffers = list(enumerate(plan.buffers if is_main else ()))

        def place(memory: Memory) -> dict[int, slice]:
            spans = {}
            for number, buffer in buffers:
                if buffer.memory == memory:
                    spans[buffer.block] = self._take(sizes[buffer.bytes])
                    self.starts[number] = spans[buffer.block].start
            return spans

        self._inputs = place(Memory.INPUT)
        self.input_bytes = {port: span.stop - span.start for port, span in self._inputs.items()}
        self._nodes = [node for each in nodes for node in each]
        self._records = self._take(8 * RECORD_WORDS * len(self._nodes))
        self.records, start = [], self._records.start
        for each in nodes:
            self.records.append(slice(start, start := start + 8 * RECORD_WORDS * len(each)))
        self.outputs = [span.start for _, span in sorted(place(Memory.OUTPUT).items())]
        self.inward, self.outward = (
            range(self._records.stop),
            range(self._records.start, self.bytes),
        )

    def _take(self, size: int) -> slice:
        start = -(-self.bytes // _ALIGNMENT) * _ALIGNMENT
        self.bytes = start + size
        return slice(start, self.bytes)

    def fill(self, staging: Array, arrays: Sequence[Array]) -> None:
        for port, span in self._inputs.items():
            staging[span] = arrays[port].reshape(-1).view(np.uint8)
        if self._nodes:
            staging[self._records] = 0

    def failure(self, staging: Array) -> tuple[int, int, int] | None:
        """The node and the words of the first record that a kernel has written."""
        if not self._nodes or not staging[self._records].any():
            return None
        records = staging[self._records].view(np.int64).reshape(-1, RECORD_WORDS)
        first = int(records[:, 1].nonzero()[0][0])
        return self._nodes[first], int(records[first, 0]), int(records[first, 1])
