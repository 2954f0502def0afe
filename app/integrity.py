"""Checks a stored file against its name, which is the SHA-256 of its content.

The process that reads a file checks it, at the time of reading, so no run pays for a check of a
file that is already loaded. `description` says what the file holds, as in "the model".
"""

import errno
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app.errors import GraphkilnError


class DamagedFileError(GraphkilnError):
    """A stored file is missing or unreadable, or its content does not match its name."""

    code = "file_damaged"


def verify_file(path: Path, description: str) -> None:
    """Raise DamagedFileError unless `path` is intact. Memory use is constant."""
    with _open_stored_file(path, description) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    _check_digest(path, description, digest)


def read_verified(path: Path, description: str) -> bytes:
    """Return the content of `path`; raise DamagedFileError unless it is intact."""
    with _open_stored_file(path, description) as file:
        content = file.read()
    _check_digest(path, description, hashlib.sha256(content).hexdigest())
    return content


def read_verified_into(path: Path, description: str, buffer: memoryview) -> None:
    """Fill `buffer` from `path`; raise DamagedFileError unless that gives the intact content."""
    with _open_stored_file(path, description) as file:
        file.readinto(buffer)
    _check_digest(path, description, hashlib.sha256(buffer).hexdigest())


@contextmanager
def _open_stored_file(path: Path, description: str) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise _create_error(path, description, "is missing") from None
    except OSError as error:
        # File systems with checksums report corruption as an I/O error.
        if error.errno not in (errno.EIO, errno.EBADMSG):
            raise
        raise _create_error(path, description, f"is damaged ({error.strerror})") from None


def _check_digest(path: Path, description: str, digest: str) -> None:
    if digest != path.name:
        raise _create_error(path, description, "is damaged: its SHA-256 does not match its name")


def _create_error(path: Path, description: str, problem: str) -> DamagedFileError:
    return DamagedFileError(
        f"The stored file files/{path.name}, which holds {description}, {problem}. Upload the "
        "same content again, or restore the file from a backup."
    )
