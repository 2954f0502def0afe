"""A server with 1,000 graphs and 100,000 jobs. As a program, it times each page of that,
and the tabs of a graph of 2,000 kernels.

python -m tests.api.dashboard.crowded
"""

import sqlite3
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from tests.live_server import LiveServer
from tests.oracle import normal, parse
from tests.small_models import scale

TABS = ["", "/picture", "/memory", "/compiler", "/profile", "/verify", "/try", "/debug"]
TABS += ["/settings", "/live"]

PAGES = ["/", "/?name=g9", "/?offset=950", "/jobs", "/jobs?offset=99950", "/docs", "/sessions"]
PAGES += ["/jobs?graph=g7", "/jobs?kind=run", "/jobs?state=succeeded&kind=compile"]
PAGES += [f"/sessions/default{tab}" for tab in ("", "/regions", "/state", "/options")]
PAGES += [f"/sessions/default/graphs/g500{tab}" for tab in TABS]


def multiply(db, table, count, **changes):
    """Copy a table's first row. A change is SQL, in which `n` counts from 2."""
    columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
    values = ", ".join(changes.get(column, f'"{column}"') for column in columns)
    db.execute(
        f"WITH RECURSIVE copies(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM copies WHERE n < ?) "
        f"INSERT INTO {table} SELECT {values} FROM copies, (SELECT * FROM {table} LIMIT 1)",
        [count],
    )


def crowded_server(data_dir):
    with LiveServer(data_dir) as first:
        first.graph("g1").add(scale())
    with closing(sqlite3.connect(data_dir / "graphkiln.db")) as db, db:
        multiply(db, "graphs", 1000, id="n", name="'g' || n")
        multiply(db, "versions", 1000, id="n", graph_id="n")
        of_graph = {"graph": "'g' || (n % 1000 + 1)", "version_id": "n % 1000 + 1"}
        multiply(db, "jobs", 100_000, sequence="n", id="'job' || n", **of_graph)
    return LiveServer(data_dir)


def deep_model(layers):
    steps = " ".join(f"m{n} = MatMul(t{n}, w) t{n + 1} = Tanh(m{n})" for n in range(layers))
    model = parse(
        f"g (float[N, 16] t0) => (float[N, 16] t{layers}) {{ {steps} }}", w=normal(16, 16)
    )
    return model.SerializeToString()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, crowded_server(Path(folder) / "data") as server:
        server.graph("deep").add(deep_model(2000))
        deep = [f"/sessions/default/graphs/deep{tab}" for tab in (*TABS, "/tasks/1000")]
        for page in (*PAGES, *deep):
            answers = [server.http.get(page).raise_for_status() for _ in range(5)]
            median = statistics.median(answer.elapsed.total_seconds() for answer in answers)
            print(f"{median * 1000:6.1f} ms  {page}")
