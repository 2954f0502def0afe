"""Checks where a run's inputs and outputs lie in regions."""

import math
from collections.abc import Iterable

from app.compiler.dtypes import NATIVE
from app.compiler.signature import TensorSpec
from app.errors import InputError
from app.services import base_rules
from app.services.errors import ConflictError
from app.services.holdings import Holdings, Region
from app.services.records import Version
from app.services.regions import Regions
from app.services.run_requests import RegionInput, RegionOutput, RunRequest
from app.workers.wiring import PlacedInput, Span


class RegionTensors:
    """Inputs may overlap each other. Nothing overlaps an output or a memory base."""

    def __init__(
        self, version: Version, request: RunRequest, holdings: Holdings, regions: Regions
    ) -> None:
        self._version, self._holdings, self._regions = version, holdings, regions
        self.inputs = {n: self._input(n, at) for n, at in (request.input_regions or {}).items()}
        self.outputs: dict[str, Span] = {}
        wanted = (request.output_regions or {}).items()
        for name, place in sorted(wanted, key=lambda item: -item[1].offset):
            self.outputs[name] = self._output(name, place)
        numbers = {span.region for span in self.spans}
        used = [each for each in holdings.regions.values() if each.id in numbers] if numbers else []
        self.devices = regions.common_devices(used) if used else None
        """Those that can reach them all."""

    @property
    def spans(self) -> list[Span]:
        return [*(placed.span for placed in self.inputs.values()), *self.outputs.values()]

    def _input(self, name: str, place: RegionInput) -> PlacedInput:
        spec = _numeric("input", name, self._version.interface.all_inputs)
        declared = spec.shape if place.shape is None else place.shape
        shape = tuple(size for size in declared or () if isinstance(size, int))
        if shape != declared:
            raise InputError(f"The input {name!r} is in a region, so it needs a shape.")
        size = math.prod(shape) * NATIVE[spec.dtype].itemsize
        region = self._holdings.region(place.region)
        return PlacedInput(
            self._span(f"input {name!r}", region, place.offset, size), spec.dtype, shape
        )

    def _output(self, name: str, place: RegionOutput) -> Span:
        _numeric("output", name, self._version.interface.outputs)
        if name in self._version.options.values.write_variables:
            raise InputError(
                f"The output {name!r} goes to a variable, so it cannot go to a region."
            )
        region = self._holdings.region(place.region)
        size = self._room_at(region, place.offset) if place.bytes is None else place.bytes
        span = self._span(f"output {name!r}", region, place.offset, size)
        for other in filter(span.overlaps, self.spans):
            raise ConflictError(
                f"The output {name!r} ({span}) overlaps another tensor of the run ({other}).",
                "overlap",
            )
        return span

    def _room_at(self, region: Region, offset: int) -> int:
        bases = (base.whole for _, base in self._regions.bases_in(self._version.session, region))
        starts = (
            s.start for s in (*bases, *self.spans) if s.region == region.id and s.start > offset
        )
        return max(min(starts, default=region.bytes) - offset, 0)

    def _span(self, subject: str, region: Region, offset: int, size: int) -> Span:
        span = Span(region.id, offset, offset + size)
        base_rules.check_aligned(f"the {subject}", offset)
        base_rules.check_fits(f"The {subject}", span, region.name, region.bytes)
        for version, base in self._regions.bases_in(self._version.session, region):
            if span.overlaps(base.whole):
                raise base_rules.overlap_error(f"The {subject}", span, version.graph, base)
        return span


def _numeric(side: str, name: str, specs: Iterable[TensorSpec]) -> TensorSpec:
    by_name = {spec.name: spec for spec in specs}
    if name not in by_name:
        raise InputError(f"The graph has the {side}s {list(by_name)}, but not {name!r:.200}.")
    if by_name[name].dtype not in NATIVE:
        raise InputError(f"The {side} {name!r} is {by_name[name].dtype}, which no region can hold.")
    return by_name[name]
