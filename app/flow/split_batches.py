"""Runs batches whose result is split, so that no message's result depends on another message."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from app.compiler.batching import NOT_BATCHABLE
from app.errors import GraphkilnError, InputError, RunError
from app.flow import arrays
from app.flow.definition import BatchSpec
from app.flow.errors import at_stage
from app.flow.plan import GraphUse, Stage
from app.flow.transactions import Values
from app.flow.work import Message, Outlet, Work
from app.workers.errors import DeviceDownError, StateLostError
from app.workers.held import Held
from app.workers.tensors import LARGEST_BYTES, digest_of_content, row_size

_Retry = Callable[[GraphkilnError], bool]
"""Queues other work in place of the work that failed with this error, or returns False."""
_REPLAY_MISMATCH = (
    "its generator failed on a batch, and the retry for this message alone yielded other values "
    "than were already sent."
)


class SplitWork(Work):
    """A batch whose results are cut along their first axis, a share for each message."""

    __slots__ = (
        "_has_added_axis",
        "_row_counts",
        "batched",
        "emitted_digests",
        "replay_digests",
        "retry",
    )

    def __init__(
        self,
        outlet: Outlet,
        members: list[Message],
        values: Values,
        row_counts: list[int],
        has_added_axis: bool,
    ) -> None:
        super().__init__(outlet, members, [values])
        self._row_counts = row_counts
        """Of each member, and then of the padding."""
        self._has_added_axis = has_added_axis
        self.batched = False
        self.retry: _Retry | None = None
        self.emitted_digests: dict[Message, deque[int]] = {}
        """Of what a generator has yielded for each member, if there may be a retry."""
        self.replay_digests: deque[int] | None = None
        """In a retry: of the messages that were already sent, and must now be yielded again."""

    def emit(self, values: Values) -> None:
        for member, share in zip(self.members, self._split(values), strict=True):
            if not share:
                continue
            if self.replay_digests:
                if self.replay_digests.popleft() != _compute_digest(share):
                    self.blame(at_stage(self.outlet.stage, RunError(_REPLAY_MISMATCH)))
                continue
            if self.retry and (digest := _compute_digest(share)) is not None:
                self.emitted_digests.setdefault(member, deque()).append(digest)
            else:
                self.retry = None  # Without a digest, a replay could not be compared.
            self.outlet.emit(member, share)

    def finish(self, values: Values | None) -> None:
        for member, share in zip(self.members, self._split(values or {}), strict=True):
            self.outlet.finish(member, share or None)

    def fail(self, error: GraphkilnError) -> None:
        if not (self.retry and self.retry(error)):
            super().fail(error)

    def _split(self, values: Values) -> Sequence[Values]:
        shares: list[Values] = [{} for _ in self.members]
        for name, tensor in values.items():
            try:
                pieces = arrays.pieces(tensor, self._row_counts)
                for share, piece in zip(shares, pieces, strict=False):
                    share[name] = (
                        arrays.without_first_axis(piece) if self._has_added_axis else piece
                    )
            except ValueError as error:
                detail = f'{name!r} {error}. For one result of a whole batch, set "split": false.'
                self.blame(at_stage(self.outlet.stage, RunError(detail)))
        return shares


class SplitBatchDispatcher:
    """Queues a batch as one run where its rows are independent, and else a run for each message.

    A graph's executor refuses a `batched` run unless the compiler has proved that independence. A
    user's function promises it by having `batch`. The built-in functions lack it: the tokenizer
    pads to the longest text, and `split` cuts across messages.
    """

    def __init__(
        self, stage: Stage, spec: BatchSpec, outlet: Outlet, enqueue: Callable[[Work], None]
    ) -> None:
        assert spec.size is not None
        work = stage.work
        self._size, self._has_padding = spec.size, spec.padding
        self._has_added_axis = spec.mode == "stack"
        self._outlet, self._enqueue = outlet, enqueue
        self._is_graph = isinstance(work, GraphUse)
        self._is_user_function = not isinstance(work, GraphUse) and work.file is not None
        self._may_stack = self._is_graph or self._is_user_function
        self._accepted_row_counts = work.padded_row_counts if isinstance(work, GraphUse) else ()

    def dispatch(self, members: list[Message], entries: list[Values]) -> None:
        """`entries` has each member's inputs, by port, with equal first sizes."""
        if not self._may_stack or (len(members) == 1 and not self._has_padding):
            for member, entry in zip(members, entries, strict=True):
                self._dispatch_single(member, entry)
            return
        row_count = sum(map(_count_rows, entries))
        if self._has_padding:
            row_count += _count_rows(entries[-1]) * (self._size - len(entries))
        row_count = self._round_up(row_count, entries[0])
        work = self._create_work(members, entries, row_count, self._has_padding)
        work.batched = self._is_graph
        if self._is_graph or len(members) > 1:
            work.retry = partial(self._retry_singly, members, entries, work.emitted_digests)
        self._enqueue(work)

    def _retry_singly(
        self,
        members: list[Message],
        entries: list[Values],
        emitted_digests: dict[Message, deque[int]],
        error: GraphkilnError,
    ) -> bool:
        if error.code in (DeviceDownError.code, StateLostError.code):
            return False
        if error.code == NOT_BATCHABLE:
            self._may_stack = False
        for member, entry in zip(members, entries, strict=True):
            if member.transaction.error:
                self._outlet.finish(member, None)
            else:
                member.is_retried = True
                self._dispatch_single(member, entry, emitted_digests.get(member))
        return True

    def _dispatch_single(
        self, member: Message, entry: Values, replay_digests: deque[int] | None = None
    ) -> None:
        """A graph gets only the padding that it requires, since padding could change its result."""
        own_rows = _count_rows(entry)
        full_rows = own_rows * self._size if self._has_padding else own_rows
        row_count = full_rows if self._is_user_function else self._round_up(own_rows, entry)
        if row_count > own_rows or self._has_added_axis or self._is_user_function:
            work = self._create_work([member], [entry], row_count, self._has_padding)
        else:
            work = _UnsplitWork(self._outlet, [member], entry, [own_rows], False)
        work.replay_digests = replay_digests
        if self._is_graph and full_rows > own_rows:
            work.retry = partial(self._retry_with_copies, member, entry, full_rows)
        self._enqueue(work)

    def _retry_with_copies(
        self, member: Message, entry: Values, row_count: int, error: GraphkilnError
    ) -> bool:
        """For a graph that fails on zeros, or needs a full batch without declaring its size."""
        if not isinstance(error, InputError | RunError) or member.transaction.error:
            return False
        member.is_retried = True
        self._enqueue(self._create_work([member], [entry], row_count, use_zeros=False))
        return True

    def _round_up(self, row_count: int, entry: Values) -> int:
        """Return the next row count that the graph accepts, if a batch may be that large."""
        accepted = next((n for n in self._accepted_row_counts if n >= row_count), row_count)
        size = accepted * sum(map(row_size, entry.values()))
        return accepted if size <= min(self._outlet.max_bytes, LARGEST_BYTES) else row_count

    def _create_work(
        self, members: list[Message], entries: list[Values], row_count: int, use_zeros: bool
    ) -> SplitWork:
        """Concatenate `entries`, and pad to `row_count` with zeros or copies of a row."""
        row_counts = list(map(_count_rows, entries))
        padding_rows = row_count - sum(row_counts)
        values = {}
        for port, last in entries[-1].items():
            tensors = [entry[port] for entry in entries]
            if padding_rows and (use_zeros or not last.shape[0]):
                tensors.append(arrays.create_zero_rows(last, padding_rows))
            elif padding_rows:
                tensors += [next(arrays.pieces(last, [1, last.shape[0] - 1]))] * padding_rows
            values[port] = arrays.concatenated(port, tensors)
        row_counts.append(padding_rows)
        return SplitWork(self._outlet, members, values, row_counts, self._has_added_axis)


class _UnsplitWork(SplitWork):
    """One message without padding, whose outputs therefore need no batch axis."""

    __slots__ = ()

    def _split(self, values: Values) -> Sequence[Values]:
        return [values]


def _count_rows(entry: Values) -> int:
    return next(iter(entry.values())).shape[0]


def _compute_digest(values: Values) -> int | None:
    """None if a tensor's bytes are on another node."""
    parts = []
    for name, tensor in sorted(values.items()):
        if isinstance(tensor.data, Held):
            return None
        parts.append((name, tensor.shape, digest_of_content(tensor.data)))
    return digest_of_content(parts)
