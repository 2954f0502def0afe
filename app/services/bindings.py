"""Checks the options about variables and images against a model, and gives what callers see."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from app.compiler.images import ImageInput, source_specs
from app.compiler.options import BoundTensor
from app.compiler.signature import Signature, TensorSpec
from app.errors import OptionError
from app.services.holdings import Variable


def resolve_variables(
    signature: Signature,
    reads: Mapping[str, str],
    writes: Mapping[str, str],
    folded: Sequence[str],
    variables: Mapping[str, Variable],
) -> dict[str, BoundTensor]:
    """A variable may come and go, so one that is missing fails the compile, not this."""
    outputs = [spec.name for spec in signature.outputs]
    for name in writes.keys() - outputs:
        raise OptionError(
            f"write_variables names the output {name!r}, but the model has {outputs}."
        )
    for variable, count in Counter(writes.values()).items():
        if count > 1:
            raise OptionError(f"write_variables writes {count} outputs to {variable!r}.")
    written, inputs = set(writes.values()), {spec.name for spec in signature.inputs}
    for variable in set(folded) - (set(reads.values()) - written):
        raise OptionError(
            f"fold_variables names {variable!r}, which the graph must read, not write."
        )
    bound = {}
    for tensor, name in sorted(reads.items()):
        found = variables.get(name)
        if found is None:
            bound[tensor] = BoundTensor(name, "")
        elif name in folded:
            bound[tensor] = BoundTensor(name, found.dtype, found.shape, found.file)
        elif tensor in inputs:
            bound[tensor] = BoundTensor(name, found.dtype)
        else:
            shape = (None,) * len(found.shape) if name in written else found.shape
            bound[tensor] = BoundTensor(name, found.dtype, shape)
    return bound


def resolve_images(
    signature: Signature, given: Mapping[str, Any], reads: Mapping[str, str]
) -> dict[str, ImageInput]:
    names = [spec.name for spec in signature.inputs if spec.name not in reads]
    for name in given.keys() - names:
        raise OptionError(f"image_inputs names the input {name!r}, but the graph takes {names}.")
    return {name: parse_image_input(name, given[name]) for name in names if name in given}


def parse_image_input(name: str, config: Any) -> ImageInput:
    try:
        return msgspec.convert(config, ImageInput)
    except msgspec.ValidationError as error:
        raise OptionError(
            f"image_inputs is wrong for {name!r}: {error!s:.300}. Its steps are objects whose op "
            "is swap, crop, resize, color, normalize or pad."
        ) from None


def adapted_inputs(
    signature: Signature, images: Mapping[str, ImageInput], *, parameters: bool
) -> Iterator[TensorSpec]:
    """The model's inputs, with pixels in place of each image input."""
    for spec in signature.inputs:
        specs = source_specs(images[spec.name], spec) if spec.name in images else (spec,)
        yield from specs if parameters else specs[:1]
