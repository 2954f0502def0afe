"""Uploaded files and run results, each named by the SHA-256 of its content."""

import hashlib
import re
import shutil
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO

from app import system
from app.integrity import read_verified

PENDING_DIRECTORY_NAME = "graphkiln.pending"

_DIGEST = re.compile("[0-9a-f]{64}")


def list_stored_files(data_dir: Path) -> set[str]:
    """Return the digests in files/. Whatever else lies there is not the server's."""
    return {path.name for path in (data_dir / "files").iterdir() if _DIGEST.fullmatch(path.name)}


def list_pending_files(data_dir: Path) -> set[str]:
    """Return the digests that have a marker, which says that no row for them has committed."""
    return {path.name for path in data_dir.glob(f"{PENDING_DIRECTORY_NAME}/*")}


def files_kept(data_dir: Path) -> AbstractContextManager[bool]:
    """For other processes than the server: meanwhile it deletes no stored file."""
    return system.locked(data_dir / "files", shared=True)


class IncomingFile:
    """A file on its way into the store, hashed as it is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._hash = hashlib.sha256()
        path.touch(system.PRIVATE_FILE_MODE, exist_ok=False)

    def append(self, data: bytes | bytearray | memoryview) -> None:
        with self.path.open("ab") as file:
            file.write(data)
        self._hash.update(data)
        self.size += len(data)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()


class Staging:
    """A folder for the files of one request, none of which is in the store yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0

    def new_file(self) -> IncomingFile:
        self._count += 1
        return IncomingFile(self._folder / str(self._count))


class Store:
    """Only the one server that has locked the data folder may open it.

    A new file is pending until a row that names it has committed. A marker file says so,
    which tells the leftover of a crash from a file whose row was lost with a newer database.
    """

    def __init__(self, data_dir: Path) -> None:
        self._files = data_dir / "files"
        self._incoming = data_dir / "incoming"
        self._markers = data_dir / PENDING_DIRECTORY_NAME
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()
        for directory in (self._files, self._incoming, self._markers):
            directory.mkdir(system.PRIVATE_DIRECTORY_MODE, exist_ok=True)
        self._pending = list_pending_files(data_dir)
        for path in self._incoming.iterdir():  # A full disk might refuse a new directory.
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def path(self, digest: str) -> Path:
        return self._files / digest

    def read(self, digest: str, description: str) -> bytes:
        """Return a file's content; raise DamagedFileError, with `description`, if it is damaged."""
        return read_verified(self.path(digest), description)

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        with tempfile.TemporaryDirectory(dir=self._incoming) as folder:
            yield Staging(Path(folder))

    def temporary_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._incoming)

    @contextmanager
    def holding(self, digests: Collection[str]) -> Iterator[None]:
        """Keep these files from `delete` while no row names them, yet or any more."""
        with self._lock:
            self._held.update(digests)
        try:
            yield
        finally:
            with self._lock:
                self._held -= Counter(digests)

    def keep(self, files: Collection[IncomingFile]) -> None:
        """Move files in, durably. Hold them until the row that names them has committed.

        A file that is there already is replaced, which repairs it if it was damaged.
        """
        for file in files:
            system.sync(file.path)
            destination = self.path(file.digest)
            with self._lock:
                if not destination.exists():
                    self._mark_pending(file)
            file.path.replace(destination)
        system.sync(self._files)

    def add(self, contents: Iterable[bytes | memoryview], held: ExitStack) -> list[str]:
        """Keep each content as a file, and hold them all until `held` closes."""
        with ExitStack() as drafts:
            files = []
            for content in contents:
                path = self._incoming / uuid.uuid4().hex
                drafts.callback(path.unlink, missing_ok=True)
                files.append(IncomingFile(path))
                files[-1].append(content)
            digests = [file.digest for file in files]
            held.enter_context(self.holding(digests))
            self.keep(files)
            drafts.pop_all()
        return digests

    def get_pending_files(self) -> set[str]:
        with self._lock:
            return set(self._pending)

    def confirm(self, digests: Set[str]) -> None:
        """Record that committed rows name these files, so that they are no longer pending."""
        with self._lock:
            for digest in self._pending.intersection(digests):
                self._clear_pending(digest)

    def sync_removals(self) -> None:
        """Make `confirm` and `delete` durable. No commit waits for this."""
        system.sync(self._files)
        system.sync(self._markers)

    def delete(self, digests: Set[str]) -> set[str]:
        """Delete files, except those that are held or that a backup may need. Return those."""
        remaining = set(digests)
        with system.locked(self._files, shared=False) as is_free:
            for digest in digests if is_free else ():
                with self._lock:
                    if digest not in self._held:
                        if _DIGEST.fullmatch(digest):
                            self.path(digest).unlink(missing_ok=True)
                        self._clear_pending(digest)
                        remaining.remove(digest)
        return remaining

    def _mark_pending(self, file: IncomingFile) -> None:
        marker = self._markers / file.digest
        try:
            marker.hardlink_to(file.path)  # Cheaper than an empty file, which needs an inode.
        except OSError:
            marker.touch(system.PRIVATE_FILE_MODE)
        self._pending.add(file.digest)

    def _clear_pending(self, digest: str) -> None:
        if digest in self._pending:
            (self._markers / digest).unlink(missing_ok=True)
            self._pending.remove(digest)
