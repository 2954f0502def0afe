"""Creates a virtual environment for a peer that needs older libraries than Graphkiln's."""

import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.zoo.store import cache_folder


def prepare_environment(package: str) -> Path:
    """Return the interpreter of an environment with `package`, installing it on first use."""
    directory = cache_folder() / "environments" / f"{package}-{sys.implementation.cache_tag}"
    python, stamp = directory / "bin" / "python", directory / "installed"
    if not stamp.exists():
        print(f"Installing {package} into {directory}", file=sys.stderr)
        venv.create(directory, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", package], check=True)
        stamp.touch()
    return python


def get_installed_version(package: str) -> str:
    """Return the version of `package` in its own environment."""
    script = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"
    command = [prepare_environment(package), "-c", script, package]
    return subprocess.check_output(command, text=True).strip()
