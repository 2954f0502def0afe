"""Programs that some tests need. Without one they are skipped, except in CI."""

import os
import shutil

import pytest


def find_tool(*names, folder=None):
    found = [path for name in names if (path := shutil.which(name, path=folder))]
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return found[0]
