"""A GPU as a device: a few lanes of streams and scratch, which all graphs share."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from app.engines.cuda.target import GpuTarget
from app.errors import InputError, LimitError
from app.runtime.cache import CompileCache
from app.runtime.cuda.binding import CudaBinding
from app.runtime.cuda.code import GpuCode
from app.runtime.cuda.gpu import Gpu, GpuBytes
from app.runtime.cuda.lanes import LANES, Lanes
from app.runtime.device import Device
from app.runtime.hardware import Hardware
from app.runtime.loaded import LoadedVariant
from app.runtime.records import WeightFile


class CudaDevice(Device):
    engine = "cuda"
    memory_type = "device"
    target: GpuTarget
    threads = LANES

    def __init__(
        self,
        hardware: Hardware,
        cache: CompileCache,
        max_run_bytes: int | None = None,
        budget_bytes: int | None = None,
    ) -> None:
        assert isinstance(hardware.target, GpuTarget)
        memory = hardware.memory_bytes
        super().__init__(cache, max_run_bytes or memory // 2, budget_bytes or memory)
        self.name, self.description, self.target = (
            hardware.name,
            hardware.description,
            hardware.target,
        )
        self.gpu = _open(hardware.name, hardware.target)
        self.lanes = Lanes(self.gpu, self.allocate)

    @property
    def scratch_bytes(self) -> int:
        return self.lanes.idle_bytes

    def release_scratch(self) -> None:
        self.lanes.release()
        self.gpu.return_memory()

    def allocate(self, size: int) -> GpuBytes:
        return self.budget.hold(size, lambda: self.gpu.allocate(size))

    def link(self, code: bytes, kernels: Iterable[int]) -> GpuCode:
        return GpuCode(code, self.gpu, self.lanes.forget)

    def bind(self, loaded: LoadedVariant, sizes: Sequence[int], is_main: bool) -> CudaBinding:
        return CudaBinding(self, loaded, sizes, is_main)

    def prepare(self, loaded: LoadedVariant, sizes: Sequence[int]) -> None:
        with suppress(InputError, LimitError):  # a request will meet that limit, or find room
            self.bind(loaded, sizes, is_main=True).capture()

    def _bring(self, file: WeightFile) -> GpuBytes:
        weights = self.allocate(file.bytes)
        weights.write(self.read_weights(file))
        return weights


def _open(name: str, target: GpuTarget) -> Gpu:
    if target.interpreted:
        from app.runtime.cuda.interpreted import InterpretedGpu

        return InterpretedGpu()
    from app.runtime.cuda.nvidia import NvidiaGpu

    return NvidiaGpu(int(name.partition(":")[2]))
