"""NumPy kernels, for nodes that ONNX Runtime cannot run and `onnx.reference` gets wrong.

A kernel takes the node's inputs by position (None if omitted) and its attributes by keyword, with
the schema's defaults. It returns one output or a tuple, which the caller converts to the node's
output types. It keeps no state, and never writes to an input.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from app.engines.host.kernels import (
    containers,
    media,
    numeric,
    quantization,
    recurrent,
    strings,
    windows,
)
from app.engines.host.lists import LIST_OPERATORS

type NumpyKernel = Callable[..., Any]

CONTAINER_KERNELS: Mapping[str, NumpyKernel] = {
    **LIST_OPERATORS,
    "SequenceEmpty": lambda dtype=None: [],
    "Identity": lambda value: value,
    "Optional": lambda value=None, type=None: value,
    "OptionalGetElement": containers.get_optional_element,
    "OptionalHasElement": containers.has_optional_element,
    "ConcatFromSequence": containers.concatenate_sequence,
}
"""These take values of any type."""

TENSOR_KERNELS: Mapping[str, NumpyKernel] = {
    "AveragePool": windows.compute_average_pool,
    "Bernoulli": numeric.draw_bernoulli,
    "Cast": numeric.cast_tensor,
    "ConvInteger": quantization.convolve_integers,
    "ConvTranspose": windows.convolve_transposed,
    "DFT": numeric.compute_dft,
    "DequantizeLinear": quantization.dequantize_linear,
    "Erf": numeric.compute_erf,
    "GRU": recurrent.run_gru,
    "Gather": lambda data, indices, axis: data.take(indices, axis),
    "ImageDecoder": media.decode_image,
    "LSTM": recurrent.run_lstm,
    "LabelEncoder": strings.encode_labels,
    "MaxPool": windows.compute_max_pool,
    "OneHot": numeric.encode_one_hot,
    "Pow": numeric.compute_power,
    "QLinearConv": quantization.convolve_quantized,
    "QLinearMatMul": quantization.multiply_quantized,
    "QuantizeLinear": quantization.quantize_linear,
    "RNN": recurrent.run_rnn,
    "Scaler": lambda x, offset=0.0, scale=1.0: (x - np.asarray(offset)) * scale,
    "StringNormalizer": strings.normalize_strings,
}
