"""A small tmpfs in a private mount namespace, so that a test can really fill a disk."""

import contextlib
import errno
import itertools
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live_server import LiveServer

_MOUNT_AND_WAIT = 'mount -t tmpfs -o size="$1" tmpfs "$2" && echo mounted && read -r _'


class SmallDisk:
    def __init__(self, mount_point, holder_pid):
        self.path = Path(f"/proc/{holder_pid}/root{mount_point}")
        """The mount point as this process, which is outside the namespace, reaches it."""
        self._mount_point = mount_point
        self._filler_indices = itertools.count()
        enter = f"nsenter --target {holder_pid} --user --mount --preserve-credentials"
        program = shlex.quote(str(Path(sys.executable).parent / "graphkiln"))
        self._program = mount_point.parent / "graphkiln"
        self._program.write_text(f'#!/bin/sh\nexec {enter} {program} "$@"\n')
        self._program.chmod(0o700)

    def start_server(self, **settings):
        return LiveServer(self._mount_point, self._program, **settings)

    def back_up(self, destination):
        command = [self._program, "backup", destination, "--data-dir", self._mount_point]
        subprocess.run(command, check=True)

    def get_free_bytes(self):
        return shutil.disk_usage(self.path).free

    def fill(self):
        """Take all free space, as another program would."""
        with (self.path / f"filler-{next(self._filler_indices)}").open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 16))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise


@contextlib.contextmanager
def mount_small_disk(mount_point, size_bytes):
    """Skips the test where this user may not create a namespace or mount in it."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("unshare and nsenter are not installed")
    mount_point.mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT_AND_WAIT, "sh"]
    with subprocess.Popen(
        [*command, str(size_bytes), mount_point], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("cannot mount a tmpfs in a private namespace")
        yield SmallDisk(mount_point, holder.pid)
