"""Takes tiny.onnxtxt from upload through a memory base to a result, with a generated client.

    openapi-python-client generate --url http://localhost:8000/openapi.json \\
        --meta none --output-path graphkiln_client
    PYTHONPATH=. python examples/generated_client.py [URL]
"""

import sys
from pathlib import Path

from graphkiln_client import Client, models
from graphkiln_client.api.graphs import add_graph, compile_graph, update_graph
from graphkiln_client.api.memory import create_region, get_memory_bases, set_memory_base
from graphkiln_client.api.runs import run_graph
from graphkiln_client.api.sessions import create_session
from graphkiln_client.types import File


def checked(answer):
    if isinstance(answer, models.Problem):
        sys.exit(f"{answer.code}: {answer.detail}")
    return answer


with Client(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000") as client:
    session = checked(create_session.sync(client=client, body=models.NewSession("generated"))).name
    tiny = {"session": session, "graph": "tiny", "client": client}
    with Path(__file__).with_name("tiny.onnxtxt").open("rb") as model:
        checked(add_graph.sync(**tiny, body=File(model), compile_=False))

    # A memory base needs a largest size.
    bounded = models.OptionsUpdate.from_dict({"options": {"shape_ranges": {"x": [[1, 8], 2]}}})
    checked(update_graph.sync(**tiny, body=bounded))
    checked(compile_graph.sync(**tiny, wait=True))

    needs = checked(get_memory_bases.sync(**tiny)).needs
    region = models.NewRegion(bytes_=needs["const"])
    checked(create_region.sync(session, "weights", client=client, body=region))
    base = models.NewBase(region="weights")
    checked(set_memory_base.sync(**tiny, kind=models.BaseKind.CONST, body=base))

    request = models.RunBody.from_dict({"inputs": {"x": [[1, 2]]}})
    print(checked(run_graph.sync(**tiny, body=request)).outputs["y"])
