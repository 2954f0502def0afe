"""Where a program's memory lies: in ranges that its caller gives, or else with the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from app.compiler.memory import ALIGNMENT
from app.errors import OptionError
from app.runtime.device import Device
from app.runtime.records import GraphRecord, WeightFile
from app.runtime.spans import Bytes, address_of, write_bytes


@dataclass(frozen=True)
class RunMemory:
    """Bytes that one run uses, and that nothing else may use until it has ended."""

    refreshable: Bytes | None = None
    """For its activations. A run that needs more borrows the device's scratch instead."""
    outputs: Mapping[str, Bytes] = field(default_factory=dict)
    """Each of these outputs is written at the start of its bytes."""


class Placement:
    """The ranges hold the variants that were compiled ahead. Later ones share those weights."""

    def __init__(
        self,
        device: Device,
        record: GraphRecord,
        const: Bytes | None = None,
        fixed: Bytes | None = None,
    ) -> None:
        needs = record.product.needs
        for given, size in ((const, needs.const), (fixed, needs.fixed)):
            if given is not None and (
                len(given) < size or (size and address_of(given) % ALIGNMENT)
            ):
                raise OptionError(
                    f"A memory base must have {size:,} aligned bytes.", "out_of_range"
                )
        self.device, self._layout, self._const, self._fixed = device, record.layout, const, fixed
        self.is_given = const is not None or fixed is not None
        self.device_bytes = needs.const * (const is None) + needs.fixed * (fixed is None)
        """What a load takes from the device."""
        self._copied: set[str] = set()

    def weights(self, file: WeightFile) -> Bytes:
        offset = self._layout.const.get(file.name)
        if self._const is None or offset is None:
            return self.device.weights(file)
        home = self._const[offset : offset + file.bytes]
        if file.name not in self._copied:
            write_bytes(home, self.device.read_weights(file))
            self._copied.add(file.name)
        return home

    def fixed(self, variant: str, size: int) -> Bytes:
        offset = self._layout.fixed.get(variant)
        if self._fixed is None or offset is None:
            return self.device.allocate(size)
        return self._fixed[offset : offset + size]

    def forget_content(self) -> None:
        """Others may write the ranges while the program is unloaded."""
        self._copied.clear()
