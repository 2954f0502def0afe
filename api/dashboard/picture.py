"""Lays out the tasks of a run as boxes and edges.

A model is mostly one long chain, which would be a thread too thin to see. So its rows are cut into
columns, like a newspaper's, until the whole has about the shape of a screen.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from app.runtime.reports import TaskReport

_WIDTH, _HEIGHT = 164, 40
_LANE, _ROW, _GUTTER = 180, 60, 70
_MOST_LANES = 3
_LEAST_ROWS = 10
_ASPECT = 1.7
_NEAR_ROWS = 8
_PARAMETERS = re.compile(r"\((?:[^()]|\([^()]*\))*\)|\[[^]]*]")

_Cell = tuple[int, int]
"""A row and a lane."""


@dataclass(frozen=True)
class Box:
    task: TaskReport
    x: int
    y: int
    heavy: bool

    @property
    def title(self) -> str:
        """The label without its operations' parameters."""
        return _PARAMETERS.sub("", self.task.label)

    @property
    def caption(self) -> str:
        """The result's shape, with an initial for each named size."""
        if self.task.writes:
            shape = self.task.writes[0].shape
            sizes = (s if s.isdigit() else s[0] if s.isidentifier() else "?" for s in shape)
            return " \N{MULTIPLICATION SIGN} ".join(sizes) or "scalar"
        return "host engine" if self.task.engine == "host" else self.task.kind


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    path: str
    far: bool


@dataclass(frozen=True)
class Picture:
    boxes: list[Box]
    edges: list[Edge]
    box_width: int = _WIDTH
    box_height: int = _HEIGHT


def draw(tasks: Sequence[TaskReport], heavy_kernels: Collection[int]) -> Picture:
    shown = [t for t in tasks if t.frame == "main" and t.kind in ("kernel", "host", "loop")]
    links = sorted(set(_links(shown)))
    places = _wrap(_cells(shown, links))
    boxes = [Box(task, *places[task.id], task.kernel in heavy_kernels) for task in shown]
    return Picture(boxes, [_edge(*link, places) for link in links])


def _links(tasks: Sequence[TaskReport]) -> Iterator[tuple[int, int]]:
    """Within a slice a value is a buffer, and between slices it is a name."""
    writers: defaultdict[int | str, list[int]] = defaultdict(list)
    for task in tasks:
        read = [b.name if b.memory == "input" else b.id for b in task.reads]
        for value in (*read, *task.takes):
            yield from ((writer, task.id) for writer in writers[value])
        given = [b.name for b in task.writes if b.memory == "output"]
        written: list[int | str] = [*(b.id for b in task.writes), *given, *task.gives]
        for value in written:
            writers[value].append(task.id)


def _cells(tasks: Sequence[TaskReport], links: list[tuple[int, int]]) -> dict[int, _Cell]:
    """From the end backwards, so that each task sits just above the first that reads it."""
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for source, target in links:
        readers[source].append(target)
    cells: dict[int, _Cell] = {}
    taken: defaultdict[int, set[int]] = defaultdict(set)
    after_full: dict[int, int] = {}
    for _, of_slice in groupby(reversed(tasks), key=lambda task: task.slice):
        floor = len(taken)
        for task in of_slice:
            below, lane = max((cells[n] for n in readers[task.id]), default=(-1, 0))
            row = wanted = max(below + 1, floor)
            while len(taken[row]) == _MOST_LANES:
                row = after_full.get(row, row + 1)
            if row > wanted:
                after_full[wanted] = row
            free = set(range(_MOST_LANES)) - taken[row]
            lane = min(free, key=lambda each: (each > len(taken[row]), abs(each - lane)))
            taken[row].add(lane)
            cells[task.id] = row, lane
    return {task: (len(taken) - 1 - row, lane) for task, (row, lane) in cells.items()}


def _wrap(cells: dict[int, _Cell]) -> dict[int, tuple[int, int]]:
    rows = max((row for row, _ in cells.values()), default=0) + 1
    lanes = max((lane for _, lane in cells.values()), default=0) + 1
    area = rows * _ROW * (lanes * _LANE + _GUTTER)
    height = max(math.ceil(math.sqrt(area / _ASPECT) / _ROW), _LEAST_ROWS)
    widths = [0] * math.ceil(rows / height)
    height = math.ceil(rows / len(widths))
    for row, lane in cells.values():
        widths[row // height] = max(widths[row // height], (lane + 1) * _LANE + _GUTTER)
    return {
        task: (sum(widths[: row // height]) + lane * _LANE, row % height * _ROW)
        for task, (row, lane) in cells.items()
    }


def _edge(source: int, target: int, places: dict[int, tuple[int, int]]) -> Edge:
    (left, top), (to_left, to_top) = places[source], places[target]
    x, y, to_x = left + _WIDTH // 2, top + _HEIGHT, to_left + _WIDTH // 2
    rows, gap = (to_top - top) // _ROW, _ROW - _HEIGHT
    if rows == 1:
        path = f"M{x} {y}C{x} {to_top} {to_x} {y} {to_x} {to_top}"
    elif left == to_left:
        side, middle = left - min(10 + 6 * rows, _GUTTER), _HEIGHT // 2
        path = f"M{left} {top + middle}C{side} {y} {side} {to_top} {left} {to_top + middle}"
    else:
        # Along the gap that is left of the target, so as to cross no box on the way down or up.
        channel = to_left - (_GUTTER if rows < 1 else _LANE - _WIDTH) // 2
        path = f"M{x} {y}v{gap // 2}H{channel}V{to_top - gap // 2}H{to_x}V{to_top}"
    near = 1 <= rows <= _NEAR_ROWS and abs(to_left - left) < _MOST_LANES * _LANE
    return Edge(source, target, path, far=not near)
