import json

import pytest
from typer.testing import CliRunner

from api.cli import main


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    """Runs a command in a folder of its own, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def call(*words, code=0, stdin=None):
        settings = {"GRAPHKILN_URL": server.url, "GRAPHKILN_TOKEN": None}
        result = CliRunner().invoke(main, words, stdin, settings, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in words else result.output

    return call
