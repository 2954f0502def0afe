import itertools
from pathlib import Path

import pytest

from tests.flow.client import FlowClient
from tests.live_server import LiveServer
from tests.small_models import LOOKUP, scale, text_model

FUNCTIONS = Path(__file__).with_name("functions")

_numbers = itertools.count()


@pytest.fixture(scope="session")
def flow_server(tmp_path_factory):
    with LiveServer(tmp_path_factory.mktemp("flows") / "data", functions_dir=FUNCTIONS) as live:
        live.graph("double").add(scale(2))
        live.graph("triple").add(scale(3))
        live.graph("lookup").add(LOOKUP)
        live.graph("same").add(text_model("same (float[N] x) => (float[N] y) { y = Identity(x) }"))
        add = "add (float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Add(a, b) }"
        live.graph("add").add(text_model(add))
        yield live


@pytest.fixture
def flow(flow_server):
    """A name that no flow has yet. Its processes end with the test."""
    client = FlowClient(flow_server.http, f"flow-{next(_numbers)}")
    yield client
    client.delete(force=True)
