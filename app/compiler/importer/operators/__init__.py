"""One importer per ONNX operator. Importing this package registers them all.

An operator that is not here, but that ONNX defines as a function of others, needs no importer.
"""

from app.compiler.importer.operators import (
    activations,
    arithmetic,
    constants,
    convolutions,
    extensions,
    indexing,
    input_checks,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
    spectra,
    trees,
)

__all__ = [
    "activations",
    "arithmetic",
    "constants",
    "convolutions",
    "extensions",
    "indexing",
    "input_checks",
    "normalization",
    "pooling",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "sampling",
    "shapes",
    "spectra",
    "trees",
]
