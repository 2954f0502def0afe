"""The compile worker process: inspects uploads and compiles graphs, one at a time."""

import contextlib
import gc
import os
from pathlib import Path

from app.compiler.extent import Extent
from app.runtime.accuracy import record_error
from app.runtime.build import compile_graph, product_of
from app.runtime.cache import CompileCache
from app.runtime.devices import find_hardware
from app.runtime.jit import NeedsCompile
from app.system import usable_cores
from app.workers import checks
from app.workers.errors import Fault
from app.workers.inspection import inspect
from app.workers.messages import (
    Compile,
    Compiled,
    FindHardware,
    Found,
    Inspect,
    Locate,
    MeasureDevice,
    Message,
    Progress,
    TaskFailed,
    ToCompiler,
    Verify,
)
from app.workers.process import join_server

_NICENESS = 10


def main() -> None:
    channel, config = join_server(ToCompiler)
    os.nice(_NICENESS)
    cache = CompileCache(Path(config.cache_dir), config.cache_bytes)
    threads = config.threads or usable_cores()

    def report(fraction: float, stage: str) -> None:
        channel.send([Progress(fraction, stage)])

    def perform(task: ToCompiler) -> Message:
        try:
            if isinstance(task, Inspect):
                return inspect(task.files, Extent(config.max_nodes, config.max_nesting))
            if isinstance(task, Verify):
                return checks.verified(task, threads, report)
            if isinstance(task, MeasureDevice):
                return checks.measured(task, threads, cache)
            if isinstance(task, FindHardware):
                return Found(find_hardware())
            if isinstance(task, Locate):
                with contextlib.suppress(NeedsCompile):
                    return Compiled(True, product_of(task.source, cache, task.target))
                return Compiled(False, None)
            cache_hit = compile_graph(task.source, cache, task.request, report, task.target)
            if task.request:
                return Compiled(cache_hit, None)
            record_error(task.source, cache, task.target)
            return Compiled(cache_hit, product_of(task.source, cache, task.target))
        except Exception as error:
            return TaskFailed(Fault.of(error))

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for task in channel.receive():
                channel.send([perform(task)])
                if _maps_stored_files(task):
                    gc.collect()  # A mapping in a reference cycle keeps a deleted file's space.


def _maps_stored_files(task: ToCompiler) -> bool:
    if isinstance(task, Compile | Verify):
        return bool(task.source.files.external or task.source.values)
    return isinstance(task, Inspect) and bool(task.files.external)


if __name__ == "__main__":
    main()
