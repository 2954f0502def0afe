import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from app.services.options import Options
from app.settings import Settings

ROOT = Path(__file__).parent.parent


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"GRAPHKILN_{name.upper()}" not in page] == []


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text()
    assert [name for name in Options.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", ["README.md", "docs/quick-start.md"])
def test_the_commands_of_a_page_print_what_their_comments_say(server, page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)
    script = "".join(block for block in blocks if "scripts/" not in block)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["bash", "-e", "-c", script.replace("localhost:8000", server.address)],
        cwd=ROOT,
        env=os.environ | {"PATH": path, "GRAPHKILN_URL": server.url},
        text=True,
    )
    answers = re.findall(r"^# (.*)", script, re.M)
    assert re.search(".*".join(map(re.escape, answers)), printed, re.S), printed


def test_the_example_client_for_triton_prints_its_answer(server):
    server.graph("tiny").add((ROOT / "examples/tiny.onnxtxt").read_bytes())
    client = [sys.executable, ROOT / "examples/triton_client.py", server.address]
    assert subprocess.check_output(client, text=True) == "[[3.0, 4.5], [0.0, 2.5]]\n"
