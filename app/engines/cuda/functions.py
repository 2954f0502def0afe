"""Turns generated source into a Triton function."""

import itertools
import linecache
from typing import Any

from app.engines.cuda.images import ENTRY

_numbers = itertools.count()


def define(source: str) -> Any:
    """Triton reads a function's text back from its file, so the text is listed as one."""
    name = f"generated_{next(_numbers)}"
    path = f"<{name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace: dict[str, Any] = {"__name__": name}
    try:
        exec(compile(source, path, "exec"), namespace)
        for value in list(namespace.values()):
            if hasattr(type(value), "rewrite"):  # the interpreter would read it only when it runs
                value.rewrite()
    finally:
        del linecache.cache[path]
    return namespace[ENTRY]
