import asyncio

import pytest

from app.compiler.source import ModelFiles
from app.errors import LimitError
from app.workers.messages import CompileLimits, WorkerConfig
from app.workers.nodes import Node
from tests.small_models import SUM_AND_QUOTIENT


@pytest.mark.parametrize(
    ("limits", "max_nodes", "setting"),
    [
        (CompileLimits(1, 0.001, 2**40), 9, "MAX_COMPILE_SECONDS"),
        (CompileLimits(1, 100, 1000), 9, "MAX_COMPILE_BYTES"),
        (CompileLimits(1, 100, 2**40), 1, "MAX_NODES"),
    ],
)
def test_a_task_past_a_limit_is_ended_and_names_the_setting(tmp_path, limits, max_nodes, setting):
    (tmp_path / "model").write_bytes(SUM_AND_QUOTIENT)

    async def inspect():
        config = WorkerConfig(str(tmp_path), 2**30, 1, 2**30, 10, max_nodes, limits)
        compilers = Node(0, "here", config).compilers
        try:
            await compilers.inspect(ModelFiles.from_path(tmp_path / "model"))
        finally:
            await compilers.close()

    with pytest.raises(LimitError, match=setting):
        asyncio.run(inspect())
