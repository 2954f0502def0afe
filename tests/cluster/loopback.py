"""A real Ray cluster on this machine, which reaches nothing outside it."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.live_server import environment

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    # Despite its name it holds on Linux too. Without it, Ray swaps 127.0.0.1 for the machine's
    # outward address, which it finds by connecting a socket to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",
}
_ROOT = Path(__file__).parents[2]


class RayNode:
    def __init__(self, temp_dir, cpus, head, **settings):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.cluster.ray_node", temp_dir, str(cpus), *head],
            env=environment(**settings) | RAY_ENVIRONMENT,
            cwd=_ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )

    def started(self):
        """The address of its cluster."""
        address = self._process.stdout.readline().strip()
        assert address, "Ray did not start"
        return address

    def kill(self):
        """All of its processes at once, as when a machine loses power."""
        if self._process.poll() is None:
            root = psutil.Process(self._process.pid)
            doomed = [root, *root.children(recursive=True)]
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in doomed:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        action(process)
            self._process.communicate()


class LoopbackCluster:
    def __init__(self, folder, head_cpus=1):
        self.folder = folder
        self._temp_dir = tempfile.mkdtemp(prefix="ray")  # A socket's path must be short.
        self._all = [RayNode(self._temp_dir, head_cpus, [])]
        self.nodes = {}
        self.address = self._all[0].started()

    def add(self, *names, **settings):
        """Nodes that each have a data folder of their own."""
        for name in names:
            own = {"data_dir": self.folder / name, "node_name": name} | settings
            self.nodes[name] = RayNode(self._temp_dir, 1, [self.address], **own)
            self._all.append(self.nodes[name])
        for name in names:
            self.nodes[name].started()

    @contextlib.contextmanager
    def joined(self):
        """Servers that start meanwhile stay on loopback too."""
        before = os.environ.copy()
        os.environ.update(RAY_ENVIRONMENT)
        try:
            yield self
        finally:
            os.environ.clear()
            os.environ.update(before)

    def close(self):
        for node in reversed(self._all):
            node.kill()
        shutil.rmtree(self._temp_dir, ignore_errors=True)
