"""Failures that lie with a worker process or a limit, and how errors cross between processes."""

import errno
import logging
import sqlite3
from dataclasses import dataclass

from app.errors import (
    GraphkilnError,
    InputError,
    LimitError,
    ModelError,
    NotFoundError,
    OptionError,
    RunError,
)
from app.integrity import DamagedFileError


class WorkerError(GraphkilnError):
    """A worker crashed or met a fault of the product's own."""

    code = "internal_error"


class DiskFullError(GraphkilnError):
    code = "disk_full"


class DeviceDownError(GraphkilnError):
    """A device, or its node, can do no work now. The same work may succeed on another."""

    code = "device_down"


class StateLostError(GraphkilnError):
    """What a device held went with its executor or its node."""

    code = "state_lost"


class TransferError(GraphkilnError):
    """A message could not be passed between the server and a worker, for lack of a resource."""

    code = "transfer_failed"


def explained(error: Exception) -> GraphkilnError:
    """Any failure as one that a caller can be shown. An unexpected one is logged."""
    if isinstance(error, GraphkilnError):
        return error
    if isinstance(error, MemoryError):
        return LimitError(f"There is not enough memory for this. {error}", "out_of_memory")
    if is_disk_full(error):
        return DiskFullError("The server's disk is full. Free some space and try again.")
    logging.getLogger("graphkiln").error("Unexpected failure", exc_info=error)
    return WorkerError(f"{type(error).__name__}: {error!s:.500}. The server's log has more.")


def is_disk_full(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    if isinstance(error, sqlite3.OperationalError):
        # SHMSIZE is a failure to extend the WAL's index. Errors of the driver itself have no code.
        code = getattr(error, "sqlite_errorcode", None)
        return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
    return error is not None and is_disk_full(error.__cause__)


_KINDS = {
    kind.__name__: kind
    for kind in (
        DamagedFileError,
        DeviceDownError,
        DiskFullError,
        InputError,
        LimitError,
        ModelError,
        NotFoundError,
        OptionError,
        RunError,
        StateLostError,
        TransferError,
    )
}


@dataclass(frozen=True)
class Fault:
    """An error as plain data."""

    kind: str
    code: str
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        known = explained(error)
        kind = next((name for name, kind in _KINDS.items() if isinstance(known, kind)), "")
        return cls(kind, known.code, known.detail)

    def error(self) -> GraphkilnError:
        return _KINDS.get(self.kind, WorkerError)(self.detail, self.code)
