"""What a caller asks of one run."""

from typing import Annotated

import msgspec

from app.compiler.signature import Signature
from app.errors import InputError
from app.workers.messages import DEFAULT_PRIORITY
from app.workers.tensors import Tensor

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]

LONGEST_SEQUENCE_ID = 256


class RegionInput(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An input whose elements lie in a region, in C order and of the model's type."""

    region: str
    offset: Count = 0
    shape: Shape | None = None
    """It may be left out if the model fixes it."""


class RegionOutput(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    region: str
    offset: Count = 0
    bytes: Count | None = None
    """The most that it may take. By default, all up to what comes next in the region."""


class RunRequest(msgspec.Struct, frozen=True, gc=False):
    inputs: list[Tensor]
    outputs: list[str] | None = None
    """The outputs to return; None for all that are not written to variables."""
    priority: int = DEFAULT_PRIORITY
    timeout_seconds: float | None = None
    sequence_id: str | None = None
    sequence_start: bool = False
    sequence_end: bool = False
    stream: str | None = None
    input_regions: dict[str, RegionInput] | None = None
    output_regions: dict[str, RegionOutput] | None = None

    @property
    def is_wired(self) -> bool:
        return self.stream is not None or bool(self.input_regions or self.output_regions)


def check_outputs(signature: Signature, wanted: list[str]) -> None:
    known = [spec.name for spec in signature.outputs]
    for index, name in enumerate(wanted):
        if name not in known:
            raise InputError(f"The model has the outputs {known}, but {name!r} was asked for.")
        if name in wanted[:index]:
            raise InputError(f"The output {name!r} is asked for twice.")


def check_example(request: RunRequest, signature: Signature) -> None:
    """Refuse the fields that a compile or a verification would not apply to `request`."""
    check_outputs(signature, request.outputs or [])
    if request.is_wired:
        raise InputError("Example inputs must be in the body, with no regions and no stream.")
    if request.timeout_seconds is not None:
        raise InputError("Example inputs take no timeout_seconds. To stop the job, cancel it.")
    if request.sequence_id is not None and not request.sequence_start:
        raise InputError(
            f"Example inputs run on the initial state, so they cannot continue the sequence "
            f"{request.sequence_id!r}. Remove sequence_id, or set sequence_start."
        )
