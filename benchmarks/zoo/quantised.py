"""Other models of the zoo, statically quantised by ONNX Runtime's own tool into QDQ form."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from onnxruntime import quantization

from benchmarks.zoo import inputs, pretrained, seeded
from benchmarks.zoo.inputs import Inputs


class _Pictures(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self) -> None:
        self._batches = iter([inputs.images(4), inputs.images(1)])

    def get_next(self) -> Inputs | None:
        return next(self._batches, None)


def _quantise(make: Callable[[Path], None], path: Path) -> None:
    """With unsigned activations, on which ONNX Runtime is fastest."""
    unsigned = quantization.QuantType.QUInt8
    with tempfile.TemporaryDirectory() as folder:
        make(floats := Path(folder) / "floats.onnx")
        quantization.quantize_static(
            floats, path, _Pictures(), per_channel=True, activation_type=unsigned
        )


def resnet50(path: Path) -> None:
    _quantise(pretrained.resnet50, path)


def mobilenetv2(path: Path) -> None:
    _quantise(seeded.mobilenetv2, path)
