import logging

import pytest

from tests.engines.cuda.running import gpu_or_interpreter


@pytest.fixture(autouse=True)
def gpu(caplog):
    """A candidate that disagrees or a capture that fails is only logged, so look there too."""
    with gpu_or_interpreter():
        yield
    assert [r.message for r in caplog.get_records("call") if r.levelno >= logging.WARNING] == []
