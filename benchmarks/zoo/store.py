"""Makes each model once, in a cache folder."""

import os
import pkgutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import in_fresh_process

MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class Model:
    name: str
    maker: str
    """`module:function` in this package; the function writes the model to the path it is given.

    It is named, not imported, because a process that measures must not load PyTorch.
    """

    def prepare(self) -> Path:
        """The model's file, with any external data beside it; made now if it is missing."""
        folder = cache_folder() / self.name
        if not folder.exists():
            print(f"Preparing {self.name}", file=sys.stderr)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                draft = Path(scratch) / self.name
                draft.mkdir()
                in_fresh_process(_make, self.maker, draft / MODEL_FILE)
                if not folder.exists():
                    draft.rename(folder)
        return folder / MODEL_FILE


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return base / "graphkiln" / "benchmarks"


def _make(maker: str, path: Path) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the tables
    pkgutil.resolve_name(f"{__package__}.{maker}")(path)
