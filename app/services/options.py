"""The options of a graph: how they are checked, layered, and turned into compile options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from app.compiler.options import CompileOptions, Precision
from app.compiler.signature import Signature
from app.errors import OptionError
from app.services import bindings
from app.services.holdings import Variable
from app.services.shape_options import GearKind, resolve_gears, resolve_ranges
from app.workers.device_names import AUTO, CPU, GPU, is_one_device

OptionValues = dict[str, Any]
"""Options as one layer states them: only those that it sets."""

_Dimension = int | str | list[int | None] | None
_Shapes = str | dict[str, str | list[_Dimension]]
_Size = Annotated[int, Field(ge=1)]
_NEED_A_MODEL = {
    *("input_shapes", "shape_ranges", "gears", "gears_only", "image_inputs"),
    *("read_variables", "write_variables", "fold_variables"),
}


class Options(BaseModel):
    """A graph's options beat its session's, which beat the server's."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    device: str = Field(
        AUTO,
        description="`auto` takes GPUs if there are any. Or `cpu`, `cuda`, `cuda:N`, or a logical "
        "id such as `1:0`.",
    )
    precision: Precision = Field(
        "fp32",
        description="`strict` uses plain sums only, and gives the same bits every time. `bf16` "
        "rounds the factors of products with weights to bfloat16: fast only with AVX512-BF16 "
        "or a GPU. `tf32` and `fp16` need a GPU.",
    )
    input_shapes: _Shapes | None = Field(
        None, description='Pins dynamic dimensions: `{"x": [1, -1]}`.'
    )
    shape_ranges: _Shapes | None = Field(
        None, description='Bounds dynamic dimensions: `{"x": [[1, 20], 3]}` or `"[1~20,3]"`.'
    )
    gears: list[_Size | list[_Size] | dict[str, list[int]]] = Field(
        [], max_length=100, description="Shapes to compile ahead, such as batch sizes `[1, 8]`."
    )
    gears_only: bool = Field(False, description="Refuse every shape that is not a gear.")
    max_variants: int = Field(10, ge=1, le=1000, description="Variants kept for each slice.")
    specialize: bool = Field(True, description="Compile static variants for shapes that prove hot.")
    max_fold_bytes: Annotated[int, Field(ge=0, lt=2**63)] | None = Field(
        None, description="The memory that constant folding may take in one compile."
    )
    batching: bool = Field(True, description="Run waiting requests as one, where that is safe.")
    instances: _Size | None = Field(None, le=4096, description="The most runs in flight at once.")
    read_variables: dict[str, str] = Field(
        {},
        description='The variables that inputs or initializers read: `{"h": "state"}`.',
    )
    write_variables: dict[str, str] = Field(
        {}, description='The variable that each of some outputs becomes: `{"h_next": "state"}`.'
    )
    fold_variables: list[str] = Field(
        [], description="Variables to compile in as weights: faster, but a change needs a rebuild."
    )
    state: Literal["sequence", "shared"] = Field(
        "sequence", description="Whether runs write a `sequence`'s own variables, or `shared` ones."
    )
    image_inputs: dict[str, dict[str, Any]] = Field(
        {}, description='Preprocessing, by input: `{"x": {"steps": [{"op": "swap"}]}}`.'
    )
    load_at_start: bool = Field(False, description="Load the graph when the server starts.")


@dataclass(frozen=True)
class Resolved:
    """All layers of options together, checked against one model."""

    values: Options
    compile: CompileOptions
    gear_kind: GearKind | None
    interface: Signature
    """What a request sends and may ask for."""

    @property
    def not_batched_reason(self) -> str | None:
        """What in the options keeps requests from being batched."""
        if not self.values.batching:
            return "the option batching is off"
        if self.compile.precision == "strict" and self.compile.gears:
            return "precision is strict, and a batch could get another gear's bits"
        if any(shape and shape[0][0] > 1 for shape in self.compile.shape_ranges.values()):
            return "shape_ranges refuses small batches, which a joint one would let through"
        return None


def check(values: Mapping[str, Any]) -> Options:
    try:
        options = Options.model_validate(values)
    except ValidationError as error:
        raise OptionError(_explain(error, values)) from None
    if options.device not in (AUTO, CPU, GPU) and not is_one_device(options.device):
        raise OptionError(
            'The option device is "auto", "cpu", "cuda", "cuda:N" or a logical id such as "1:0", '
            f"not {options.device!r:.60}."
        )
    for name, config in options.image_inputs.items():
        bindings.parse_image_input(name, config)
    return options


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    problem = error.errors()[0]
    name = str(problem["loc"][0]) if problem["loc"] else ""
    if name not in Options.model_fields:
        return f"There is no option {name!r:.60}. There are: {', '.join(Options.model_fields)}."
    advice = Options.model_fields[name].description
    cause = f" {problem['msg']}." if len(problem["loc"]) == 1 else ""
    return f"The option {name} cannot be {values[name]!r:.200}.{cause} {advice}"


def check_server_defaults(values: OptionValues) -> None:
    check(values)
    if misplaced := sorted(_NEED_A_MODEL & values.keys()):
        raise OptionError(f"{misplaced[0]} depends on the model. Set it on a session or a graph.")


def patched(values: OptionValues, changes: OptionValues) -> OptionValues:
    """Apply changes to one layer. None unsets an option, so that it is inherited again."""
    unknown = {name: value for name, value in changes.items() if name not in Options.model_fields}
    result = {name: value for name, value in (values | changes).items() if value is not None}
    check(result | unknown)
    return result


def resolve(
    values: OptionValues, signature: Signature, variables: Mapping[str, Variable] | None = None
) -> Resolved:
    options = check(values)
    reads, writes, folded = options.read_variables, options.write_variables, options.fold_variables
    bound = bindings.resolve_variables(signature, reads, writes, folded, variables or {})
    images = bindings.resolve_images(signature, options.image_inputs, reads)
    tensors = list(bindings.adapted_inputs(signature, images, parameters=False))
    unfolded = [spec for spec in tensors if reads.get(spec.name) not in folded]
    ranges = resolve_ranges(unfolded, options.input_shapes, options.shape_ranges)
    kind, gears = resolve_gears([s for s in tensors if s.name not in reads], ranges, options.gears)
    if options.gears_only and not gears:
        raise OptionError("gears_only is on, but the option gears lists none.")
    compiled = CompileOptions(
        precision=options.precision,
        shape_ranges=ranges,
        gears=gears,
        gears_only=options.gears_only,
        max_variants=options.max_variants,
        specialize=options.specialize,
        variables=bound,
        state_outputs=tuple(sorted(writes)),
        image_inputs=images,
        max_fold_bytes=options.max_fold_bytes,
    )
    sent = bindings.adapted_inputs(signature, images, parameters=True)
    required, optional = (
        tuple(spec for spec in specs if spec.name not in reads)
        for specs in (sent, signature.optional_inputs)
    )
    interface = Signature(required, signature.outputs, optional)
    return Resolved(options, compiled, kind, interface)
