"""Checks the options `input_shapes`, `shape_ranges` and `gears` against a model's signature."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from app.compiler.options import Shapes
from app.compiler.signature import Dimension, TensorSpec
from app.errors import OptionError

Range = tuple[int, int | None]
Ranges = dict[str, tuple[Range, ...]]
GivenDimension = int | str | Sequence[int | None] | None
GivenShapes = str | Mapping[str, str | Sequence[GivenDimension]]
GivenGear = int | Sequence[int] | Mapping[str, Sequence[int]]
GearKind = Literal["batch_size", "image_size", "dimensions"]

_ANY: Range = (0, None)
_LARGEST = 2**62
_DIMENSION = re.compile(r"\s*(-1|[0-9]{1,19})\s*(?:~\s*(-1|[0-9]{1,19})\s*)?")


def resolve_ranges(
    inputs: Sequence[TensorSpec], pinned: GivenShapes | None, ranged: GivenShapes | None
) -> Ranges:
    """The bounds that the model and both options leave, for each input that an option names."""
    specs = {spec.name: spec for spec in inputs}
    ranges: Ranges = {}
    for option, given in (("input_shapes", pinned), ("shape_ranges", ranged)):
        for name, wanted in _parse(option, given, list(specs)):
            if option == "input_shapes" and any(r != _ANY and r[0] != r[1] for r in wanted):
                raise OptionError("input_shapes takes sizes or -1. Give ranges in shape_ranges.")
            known = ranges.get(name) or _declared(specs[name], len(wanted))
            ranges[name] = _narrow(option, name, known, wanted)
    return ranges


def _parse(
    option: str, given: GivenShapes | None, names: list[str]
) -> Iterator[tuple[str, tuple[Range, ...]]]:
    if isinstance(given, str):
        shapes = re.split(r"(?<=\])\s*,", given)
        if len(shapes) != len(names):
            raise OptionError(
                f"{option} as text, like [1~20,3,-1],[8], needs one shape for each of the inputs "
                f"{names}, but has {len(shapes)}."
            )
        given = dict(zip(names, shapes, strict=True))
    for name, shape in (given or {}).items():
        if name not in names:
            raise OptionError(f"{option} names the input {name!r}, but the model has {names}.")
        if isinstance(shape, str):
            inside = shape.strip().removeprefix("[").removesuffix("]")
            shape = inside.split(",") if inside.strip() else []
        yield name, tuple(_parse_dimension(option, dimension) for dimension in shape)


def _parse_dimension(option: str, given: GivenDimension) -> Range:
    bounds: Sequence[int | None]
    if isinstance(given, str):
        match = _DIMENSION.fullmatch(given)
        bounds = [int(match[1]), int(match[2] or match[1])] if match else []
    else:
        bounds = [given, given] if given is None or isinstance(given, int) else given
    if len(bounds) == 2:
        low, high = (None if bound == -1 else bound for bound in bounds)
        if 0 <= (low or 0) <= (_LARGEST if high is None else high) <= _LARGEST:
            return low or 0, high
    raise OptionError(
        f"{option} has the dimension {given!r}. Write a size, -1 for any size, or a range from "
        'least to greatest such as [1, 20] or "1~20".'
    )


def _declared(spec: TensorSpec, rank: int) -> tuple[Range, ...]:
    shape: Sequence[Dimension] = [None] * rank if spec.shape is None else spec.shape
    return tuple((size, size) if isinstance(size, int) else _ANY for size in shape)


def _narrow(
    option: str, name: str, known: Sequence[Range], wanted: Sequence[Range]
) -> tuple[Range, ...]:
    both = [
        (max(a[0], b[0]), min((high for high in (a[1], b[1]) if high is not None), default=None))
        for a, b in zip(known, wanted, strict=False)
    ]
    if len(known) != len(wanted) or any(high is not None and low > high for low, high in both):
        raise OptionError(
            f"{option} gives the input {name!r} the shape {_text(wanted)}, which does not fit "
            f"{_text(known)}."
        )
    return tuple(both)


def _text(shape: Sequence[Range]) -> str:
    def dimension(low: int, high: int | None) -> str:
        return "-1" if (low, high) == _ANY else str(low) if low == high else f"{low}~{high or -1}"

    return f"[{','.join(dimension(*bounds) for bounds in shape)}]"


@dataclass(frozen=True)
class _Free:
    """A dynamic dimension that a gear must fix, in one or more inputs."""

    label: str


def resolve_gears(
    inputs: Sequence[TensorSpec], ranges: Ranges, gears: Sequence[GivenGear]
) -> tuple[GearKind | None, tuple[Shapes, ...]]:
    """The kind of the gears, and for each the shapes of all inputs."""
    if not gears:
        return None, ()
    if all(isinstance(gear, Mapping) for gear in gears):
        templates = {}
    else:
        templates = _templates(inputs, ranges)
    resolved = []
    for gear in gears:
        given = gear if isinstance(gear, Mapping) else _fill(templates, gear)
        resolved.append(_whole_shapes(inputs, ranges, given))
        if resolved[-1] in resolved[:-1]:
            raise OptionError(f"gears lists {gear} twice.")
    return _kind(templates), tuple(resolved)


def _templates(inputs: Sequence[TensorSpec], ranges: Ranges) -> dict[str, list[int | _Free]]:
    sized: dict[str, list[tuple[str, Range]]] = {}
    for spec in inputs:
        if spec.shape is None and spec.name not in ranges:
            raise OptionError(f"gears needs the rank of {spec.name!r}: give it in input_shapes.")
        bounds = ranges.get(spec.name) or _declared(spec, 0)
        sized[spec.name] = [
            (size if isinstance(size, str) else f"{spec.name}[{axis}]", bounds[axis])
            for axis, size in enumerate(spec.shape or [None] * len(bounds))
        ]
    pinned = {label: low for each in sized.values() for label, (low, high) in each if low == high}
    return {
        name: [
            low if low == high else pinned.get(label, _Free(label)) for label, (low, high) in each
        ]
        for name, each in sized.items()
    }


def _free_axes(templates: Mapping[str, list[int | _Free]]) -> list[tuple[int, _Free]]:
    return [
        (axis, size)
        for shape in templates.values()
        for axis, size in enumerate(shape)
        if isinstance(size, _Free)
    ]


def _fill(templates: dict[str, list[int | _Free]], gear: int | Sequence[int]) -> Shapes:
    axes = _free_axes(templates)
    distinct = list(dict.fromkeys(free for _, free in axes))
    values = [gear] if isinstance(gear, int) else gear
    if axes and len(values) == 1 and not any(axis for axis, _ in axes):
        values = [values[0]] * len(axes)
    elif len(values) == len(distinct):
        values = [values[distinct.index(free)] for _, free in axes]
    if len(values) != len(axes) or not axes:
        raise OptionError(
            f"The gear {gear} needs a size for each dynamic dimension, and the model has "
            f"{[free.label for free in distinct] or 'none'}. input_shapes can pin some of them."
        )
    supply = iter(values)
    return {
        name: tuple(next(supply) if isinstance(size, _Free) else size for size in shape)
        for name, shape in templates.items()
    }


def _whole_shapes(
    inputs: Sequence[TensorSpec], ranges: Ranges, gear: Mapping[str, Sequence[int]]
) -> Shapes:
    given = dict(_parse("gears", gear, [spec.name for spec in inputs]))
    shapes = {}
    for spec in inputs:
        known = ranges.get(spec.name) or _declared(spec, len(given.get(spec.name, ())))
        bounds = _narrow("gears", spec.name, known, given.get(spec.name, known))
        if any(low != high for low, high in bounds):
            raise OptionError(f"The gear {gear} leaves {spec.name!r} dynamic: {_text(bounds)}.")
        shapes[spec.name] = tuple(low for low, _ in bounds)
    return shapes


def _kind(templates: dict[str, list[int | _Free]]) -> GearKind:
    axes = {axis for axis, _ in _free_axes(templates)}
    ranks = {len(s) for s in templates.values() if any(isinstance(size, _Free) for size in s)}
    if axes == {0}:
        return "batch_size"
    return "image_size" if ranks == {4} and axes in ({1, 2}, {2, 3}) else "dimensions"
