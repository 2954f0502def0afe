"""How the scripts choose a Python and keep `.venv` at that version."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose `.venv` has Python 3.11."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "pip"):
        (tmp_path / ".venv/bin" / name).write_text("#!/bin/sh\necho 3.11\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    (tmp_path / ".venv/installed").touch()
    return tmp_path


def make_environment(checkout, python):
    command = ["bash", "-euc", "source scripts/environment; make_environment"]
    environment = os.environ | {"PYTHON": str(python)}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def test_environment_of_another_version_is_replaced(checkout):
    assert make_environment(checkout, sys.executable).returncode == 0
    version = subprocess.check_output([checkout / ".venv/bin/python", "--version"], text=True)
    assert version.startswith(f"Python {VERSION}.")
    assert not (checkout / ".venv/installed").exists()


def test_missing_version_is_explained_and_the_environment_is_kept(checkout):
    result = make_environment(checkout, checkout / ".venv/bin/python")
    assert result.returncode == 1
    assert f"uv python install {VERSION}" in result.stderr
    assert (checkout / ".venv/installed").exists()


def test_package_image_and_readme_require_the_same_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"].startswith(f">={VERSION}")
    assert (ROOT / "Dockerfile").read_text().count(f"FROM python:{VERSION}-slim") == 2
    assert f"Python {VERSION}" in (ROOT / "README.md").read_text()
