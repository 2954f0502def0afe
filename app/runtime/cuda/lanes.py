"""What each run in flight has to itself. While one copies, the others compute."""

from collections.abc import Callable
from queue import Empty, LifoQueue

import numpy as np

from app.compiler.dtypes import Array
from app.runtime.cuda.gpu import Gpu, GpuBytes, Replay

LANES = 4
_MOST_GRAPHS = 256
_PAGE = 64 << 10

GraphKey = tuple[int, str, int]
"""Which variant, which sizes, and the address of a memory base for its activations, or 0."""


class Lane:
    def __init__(self, gpu: Gpu, allocate: Callable[[int], GpuBytes]) -> None:
        self.queue, self._gpu, self._allocate = gpu.queue(), gpu, allocate
        self.features = self.transit = self._nothing = gpu.allocate(0)
        self.staging: Array = np.empty(0, np.uint8)
        """Pinned, and laid out like `transit`, which holds inputs, error records and outputs."""
        self.graphs: dict[GraphKey, Replay] = {}
        """They hold the addresses of that memory, so they go whenever it moves."""

    def reserve(self, features: int, transit: int) -> None:
        if features > len(self.features):
            self.graphs, self.features = {}, self._nothing  # the old and the new never coexist
            self.features = self._allocate(_rounded(features))
        if transit > len(self.transit):
            self.graphs, self.transit = {}, self._nothing
            self.staging = self._gpu.pinned(_rounded(transit))
            self.transit = self._allocate(_rounded(transit))

    def remember(self, key: GraphKey, replay: Replay) -> None:
        for oldest in list(self.graphs)[:-_MOST_GRAPHS]:
            self.graphs.pop(oldest, None)
        self.graphs[key] = replay

    def release(self) -> None:
        self.graphs, self.staging = {}, np.empty(0, np.uint8)
        self.features = self.transit = self._nothing


def _rounded(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


class Lanes:
    """The one that was used last is used next, so only a load of several runs fills the others."""

    def __init__(self, gpu: Gpu, allocate: Callable[[int], GpuBytes]) -> None:
        self._all = [Lane(gpu, allocate) for _ in range(LANES)]
        self._idle: LifoQueue[Lane] = LifoQueue()
        self.borrow, self.give_back = self._idle.get, self._idle.put
        for lane in self._all:
            self.give_back(lane)

    @property
    def idle_bytes(self) -> int:
        return sum(len(lane.features) + len(lane.transit) for lane in list(self._idle.queue))

    def release(self) -> None:
        taken = []
        try:
            while True:
                taken.append(self._idle.get_nowait())
        except Empty:
            for lane in taken:
                lane.release()
                self.give_back(lane)

    def forget(self, variant: int) -> None:
        for graphs in (lane.graphs for lane in self._all):
            for key in list(graphs):
                if key[0] == variant:
                    graphs.pop(key, None)
