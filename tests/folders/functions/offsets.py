"""The function that a flow in the data directories of format 4 and later calls."""

from pathlib import Path


def add_offset(x, offset_file):
    return x + float(Path(offset_file).read_text())
