"""Lays a flow out from left to right: its inputs, its stages, and its outputs."""

from collections import Counter
from dataclasses import dataclass

from app.services.flow_summary import FlowSummary, QueueReport, StageReport

_INPUTS, _OUTPUTS = "the inputs", "the outputs"
_STAGE_WIDTH, _END_WIDTH, _HEIGHT = 208, 116, 112
_GAP, _MARGIN, _ARCH = 44, 12, 30


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    width: int
    height: int = _HEIGHT


@dataclass(frozen=True)
class StageBox:
    box: Box
    stage: StageReport
    queue: QueueReport | None
    share: float
    """Of the time that all stages have been busy."""


@dataclass(frozen=True)
class Arrow:
    path: str
    kind: str


@dataclass(frozen=True)
class FlowPicture:
    width: int
    height: int
    inputs: Box
    outputs: Box
    stages: list[StageBox]
    arrows: list[Arrow]


def draw(summary: FlowSummary) -> FlowPicture:
    links = _links(summary)
    columns = {_INPUTS: 0}
    for source, target in links:
        columns[target] = max(columns.get(target, 0), columns[source] + 1)
    columns[_OUTPUTS] = max(columns[stage.name] for stage in summary.stages) + 1
    filled: Counter[int] = Counter()
    boxes = {}
    for name, column in columns.items():
        x = _MARGIN + column * (_STAGE_WIDTH + _GAP) - bool(column) * (_STAGE_WIDTH - _END_WIDTH)
        y = _ARCH + filled[column] * (_HEIGHT + _ARCH)
        boxes[name] = Box(x, y, _END_WIDTH if name in (_INPUTS, _OUTPUTS) else _STAGE_WIDTH)
        filled[column] += 1
    queues = {queue.stage: queue for queue in summary.queues}
    total = sum(stage.busy_seconds for stage in summary.stages) or 1
    return FlowPicture(
        width=boxes[_OUTPUTS].x + _END_WIDTH + _MARGIN,
        height=max(filled.values()) * (_HEIGHT + _ARCH) + _ARCH,
        inputs=boxes[_INPUTS],
        outputs=boxes[_OUTPUTS],
        stages=[
            StageBox(boxes[each.name], each, queues.get(each.name), each.busy_seconds / total)
            for each in summary.stages
        ],
        arrows=[Arrow(_path(boxes[a], boxes[b]), kind) for (a, b), kind in links.items()],
    )


def _links(summary: FlowSummary) -> dict[tuple[str, str], str]:
    """In an order in which all that lead to a stage come before any that leave it."""
    producers = {f"{s.name}.{port}": s.name for s in summary.stages for port in s.outputs}
    links = {}
    for stage in summary.stages:
        for value in stage.inputs.values():
            if source := producers.get(value):
                links[source, stage.name] = "handed" if stage.handed_over_by else "queued"
            elif stage.invoked_by:
                links[stage.invoked_by, stage.name] = "invoked"
            else:
                links[_INPUTS, stage.name] = "queued"
    for value in summary.output_sources.values():
        links[producers.get(value, _INPUTS), _OUTPUTS] = "queued"
    return links


def _path(source: Box, target: Box) -> str:
    """An arrow that skips a column passes through the gap above a row."""
    left, right = source.x + source.width, target.x
    start, end = source.y + _HEIGHT // 2, target.y + _HEIGHT // 2

    def bend(x: int, y: int, to: int) -> str:
        return f"C{x + _GAP // 2},{y} {x + _GAP // 2},{to} {x + _GAP},{to}"

    if right - left <= _GAP:
        return f"M{left},{start} {bend(left, start, end)}"
    gap = max(source.y, target.y) - _ARCH // 2
    return (
        f"M{left},{start} {bend(left, start, gap)} H{right - _GAP} {bend(right - _GAP, gap, end)}"
    )
