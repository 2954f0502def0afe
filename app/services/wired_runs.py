"""Runs that use variables, a sequence, a stream, regions or memory bases."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import msgspec

from app.errors import InputError
from app.services import base_rules, streams, variables
from app.services.catalog import Catalog
from app.services.deployment import Deployment
from app.services.deployments import Deployments
from app.services.errors import ConflictError
from app.services.holdings import Holdings
from app.services.instances import Instance
from app.services.records import Failure, Version
from app.services.region_tensors import RegionTensors
from app.services.regions import Regions
from app.services.run_requests import RunRequest
from app.services.sequences import RunState, SequenceAccess, Sequences
from app.services.turns import Turns
from app.store import Store
from app.workers import messages
from app.workers.errors import DeviceDownError, explained
from app.workers.messages import Ran
from app.workers.state import lost
from app.workers.tensors import Tensor, container_of
from app.workers.wiring import SequenceStep, StoredValue, Wiring

_ABANDONED = Failure("cancelled", "A run was cancelled, or its timeout expired.")


@dataclass(frozen=True)
class Wires:
    """The services that a wired run draws on."""

    catalog: Catalog
    store: Store
    turns: Turns
    deployments: Deployments
    variables: variables.Variables
    sequences: Sequences
    streams: streams.Streams
    regions: Regions


class WiredRun:
    """From its creation until it closes, it has its place in every order that it must keep."""

    def __init__(self, wires: Wires, version: Version, request: RunRequest) -> None:
        self._wires, self._version, self._request = wires, version, request
        holdings = wires.catalog.holdings(version.session)
        _check_state(version, request)
        self._stream = None if request.stream is None else holdings.stream(request.stream)
        self._tensors = RegionTensors(version, request, holdings, wires.regions)
        self._sequence: RunState | None = None
        self._failure: Failure | None = _ABANDONED
        self._resources = ExitStack()
        if spans := self._tensors.spans:  # It can raise, so it must come before the turn is taken.
            self._resources.enter_context(wires.regions.using(spans))
        self._turn = self._resources.enter_context(wires.turns.take(self._keys(version)))

    def close(self) -> None:
        if self._stream and self._failure:
            self._wires.streams.fail(self._stream, self._failure)
        self._resources.close()

    def _keys(self, version: Version) -> frozenset[Hashable]:
        keys = {streams.turn_key(self._stream)} if self._stream else set()
        if version.variables and self._request.sequence_id is not None:
            keys.add(("sequence", version.session, self._request.sequence_id))
        elif version.options.values.write_variables:
            keys.update(variables.turn_keys(version.session, version.variables))
        return frozenset(keys)

    async def run(self) -> Ran:
        await self._turn.wait()
        try:
            if self._stream:
                self._wires.streams.check_sound(self._stream)
            ran = await self._call(await self._wires.deployments.get(self._version))
        except Exception as error:
            self._failure = Failure.of(explained(error))
            raise
        self._failure = None
        return ran

    async def _call(self, deployment: Deployment) -> Ran:
        """All that it reads of the catalog is read at one moment, with the deployment."""
        request, version = self._request, deployment.version
        writes, wanted = version.options.values.write_variables, request.outputs
        admitted_with = self._version.options.values.write_variables, self._turn.keys
        if (writes, self._keys(version)) != admitted_with:
            raise ConflictError("The graph's variables were bound anew while this run waited.")
        if wanted is None:
            wanted = [spec.name for spec in version.signature.outputs if spec.name not in writes]
        with ExitStack() as held:
            wiring = self._wiring(version, held)
            shared = {} if wiring.sequence else writes
            ran = await self._send(deployment, list(dict.fromkeys((*wanted, *shared))), wiring)
        if state := [output for output in ran.outputs if output.name in shared]:
            values = [msgspec.structs.replace(each, name=shared[each.name]) for each in state]
            await self._wires.variables.commit(version.session, values)
        outputs = [self._shown(output) for output in ran.outputs[: len(wanted)]]
        return msgspec.structs.replace(ran, outputs=outputs)

    async def _send(self, deployment: Deployment, outputs: list[str], wiring: Wiring) -> Ran:
        """To where its regions and its sequence are, and if they allow it, its stream."""
        request, sequence, among = self._request, self._sequence, self._tensors.devices
        home = sequence.find_device() if sequence else None
        if home and among is not None and home not in among:
            raise ConflictError(
                f"The sequence is on the device {home}, which cannot reach the run's regions.",
                "wrong_device",
            )

        among = [home] if home else among
        session, stream, all_streams = self._version.session, self._stream, self._wires.streams
        preferred = all_streams.home(session, stream) if stream else None
        first = deployment.near(preferred, among) if preferred else None

        async def run(instance: Instance) -> Ran:
            if stream:
                all_streams.settle(session, stream, instance.device)
            if sequence:
                sequence.set_device(instance.device)
            ran = await instance.call(
                messages.Run, request.inputs, outputs, request.priority, wiring
            )
            assert isinstance(ran, Ran)
            return ran

        try:
            return await deployment.anywhere(run, among, first)
        except DeviceDownError:
            if home:
                raise lost() from None
            raise

    def _wiring(self, version: Version, held: ExitStack) -> Wiring:
        wires, request, sequence = self._wires, self._request, None
        wiring = read_only_wiring(wires, version, request.inputs, held)
        _check_written(version, wires.catalog.holdings(version.session))
        if version.variables and request.sequence_id is not None:
            start, writes = request.sequence_start, version.options.values.write_variables
            reads = {value.variable for value in wiring.variables}
            access = SequenceAccess(
                version.graph, reads, set(writes.values()), start, request.sequence_end
            )
            step = wires.sequences.step(version.session, request.sequence_id, access)
            self._sequence = held.enter_context(step)
            sequence = SequenceStep(self._sequence.handles, start, writes)
        tensors = self._tensors
        return replace(wiring, sequence=sequence, inputs=tensors.inputs, outputs=tensors.outputs)

    def _shown(self, output: Tensor) -> Tensor:
        """For an output in a region, the caller gets its description."""
        place = (self._request.output_regions or {}).get(output.name)
        if place is None:
            return output
        found = {"region": place.region, "offset": place.offset}
        return container_of(
            output.name, "place()", found | {"dtype": output.dtype, "shape": output.shape}
        )


def read_only_wiring(
    wires: Wires, version: Version, inputs: list[Tensor], held: ExitStack
) -> Wiring:
    """The version's variables as they are now, whose files `held` then keeps, and its scratch."""
    base_rules.check_usable(version)
    holdings, bound = wires.catalog.holdings(version.session), version.options.compile.variables
    for tensor in inputs:
        if tensor.name in bound:
            raise InputError(
                f"The input {tensor.name!r} is read from the variable "
                f"{bound[tensor.name].variable!r}, so a request cannot give it.",
                "unknown_input",
            )
    read = {name: holdings.variable(b.variable) for name, b in bound.items() if b.value is None}
    if read:
        held.enter_context(wires.store.holding([variable.file for variable in read.values()]))
    values = tuple(
        StoredValue(name, v.name, str(wires.store.path(v.file)), v.dtype, v.shape)
        for name, v in read.items()
    )
    scratch = (base.scratch for base in version.bases if base.scratch.end > base.scratch.start)
    return Wiring(values, refreshable=next(scratch, None))


def _check_state(version: Version, request: RunRequest) -> None:
    options = version.options.values
    if not options.write_variables:
        return
    if options.state == "sequence" and request.sequence_id is None:
        raise InputError(
            "This graph writes state, so a run needs a sequence_id, and the first of a sequence "
            'sequence_start. For one state for all callers, set the option state to "shared".',
            "sequence_required",
        )
    if options.state == "shared" and request.sequence_id is not None:
        raise InputError(
            "All callers share this graph's state, so a sequence_id would keep nothing apart.",
            "state_is_shared",
        )


def _check_written(version: Version, holdings: Holdings) -> None:
    for spec in version.signature.outputs:
        name = version.options.values.write_variables.get(spec.name)
        if name is not None and (dtype := holdings.variable(name).dtype) != spec.dtype:
            raise ConflictError(
                f"The variable {name!r} is {dtype}, but the output {spec.name!r} is {spec.dtype}.",
                "variable_mismatch",
            )
