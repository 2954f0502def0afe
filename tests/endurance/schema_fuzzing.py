"""Has Schemathesis call every operation of a server that holds one of everything.

It looks for server errors and for answers that depart from the OpenAPI document.

    python -m tests.endurance.schema_fuzzing PATH/TO/schemathesis
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.folders.make import fill
from tests.live_server import LiveServer

CONFIGURATION = """
[checks]
enabled = false
not_a_server_error = { enabled = true, expected-statuses = ["2xx", "3xx", "4xx", "504"] }
status_code_conformance.enabled = true
content_type_conformance.enabled = true
response_headers_conformance.enabled = true
response_schema_conformance.enabled = true

[parameters]
"path.session" = "kept"
"path.graph" = "scale"
"path.flow" = "twice"
"path.model" = "kept:scale"
"""
"""A 504 answers a request that set a tiny timeout for itself."""

ROUNDS = (
    ("--exclude-method", "DELETE", "--exclude-operation-id-regex", "fetch"),
    ("--include-method", "DELETE"),
)
"""Deleting comes last, so that the others find what they name. A fetch may wait for minutes."""


def main(program, examples):
    with tempfile.TemporaryDirectory() as folder, LiveServer(Path(folder) / "data") as server:
        fill(server)
        (Path(folder) / "schemathesis.toml").write_text(CONFIGURATION)
        command = [program, "run", f"{server.url}/openapi.json", "--seed", "1", "-n", examples]
        command += ["--phases", "examples,coverage,fuzzing", "--request-timeout", "60"]
        return max(subprocess.call([*command, *which], cwd=folder) for which in ROUNDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=lambda path: Path(path).absolute())
    parser.add_argument("--examples", default="20", help="for each operation")
    sys.exit(main(**vars(parser.parse_args())))
