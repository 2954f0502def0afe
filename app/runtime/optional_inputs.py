"""Selects the first slice for a request that sends optional inputs.

An optional input that is a port of the first slice is data. Any other is its initializer, and is
folded like every constant. So each set of sent inputs has a first slice of its own, up to
MAX_INPUT_SETS. A further set uses the slice of a superset, with default values for the rest.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from app.compiler.dtypes import Array
from app.compiler.slices import Port, observe
from app.runtime.default_values import read_default_values
from app.runtime.inputs import check_request
from app.runtime.jit import NeedsCompile, VariantRequest
from app.runtime.records import GraphRecord, defaults_name
from app.runtime.slices import Context, Slice

MAX_INPUT_SETS = 8


class OptionalInputs:
    def __init__(self, record: GraphRecord, context: Context) -> None:
        self._record, self._context = record, context
        self._check = partial(check_request, record.signature, context.options)
        self._all_names = frozenset(spec.name for spec in record.signature.all_inputs)
        self._slices: dict[frozenset[str], Slice] = {}
        """By the names of all its ports."""
        self._default_values: dict[str, Array] | None = None
        # Under `strict`, the bits of a result must not depend on which requests came before.
        self._max_sets = 0 if context.options.precision == "strict" else MAX_INPUT_SETS

    def select_slice(self, values: dict[str, Any]) -> Slice:
        """Raises InputError for invalid `values`. Adds the defaults that the slice takes."""
        sent = frozenset(values)
        if first := self._slices.get(sent):
            return first
        self._check(values)
        with self._context.lock:
            names = sent
            if len(self._slices) >= self._max_sets:
                supersets = (known for known in self._slices if known >= sent)
                names = min(supersets, key=len, default=self._all_names)
            first = self._slices.get(names) or self._add_slice(names)
        if omitted := names - sent:
            defaults = self._load_default_values(first, values)
            values.update((name, defaults[name]) for name in omitted)
        return first

    def unload(self) -> None:
        self._default_values = None

    def _add_slice(self, names: frozenset[str]) -> Slice:
        start, specs = self._record.start, self._record.signature.optional_inputs
        ports = (Port(spec.name, spec.dtype, spec.shape) for spec in specs if spec.name in names)
        first = self._context.slice_at(replace(start, ports=(*start.ports, *ports)))
        first.check = self._check
        self._slices[names] = first
        return first

    def _load_default_values(self, first: Slice, values: Mapping[str, Any]) -> dict[str, Array]:
        key, cache = self._context.key, self._context.cache
        defaults = self._default_values or read_default_values(cache, defaults_name(key))
        if defaults is None:
            sample = {name: observe(value) for name, value in values.items()}
            cause = "a request left out optional inputs that this slice takes"
            raise NeedsCompile(VariantRequest(key, first.start, sample, False, cause))
        self._default_values = defaults
        return defaults
