"""Writes tokenizer.json files, and selects the release of `tokenizers` that subprocesses import."""

import json
import os
import sys
from pathlib import Path

import pytest

TOKENIZERS_RELEASES = ["installed", "0.23"]


def select_tokenizers(release, monkeypatch):
    if release == "installed":
        return
    directory = Path(sys.prefix, f"tokenizers-{release}")
    if not directory.is_dir():
        pytest.skip(f"{directory} is missing; scripts/test installs it")
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


def write_tokenizer(path, words, **settings):
    """A tokenizer that splits on whitespace, in which a word's id is its index in `words`."""
    vocabulary = {word: index for index, word in enumerate(words)}
    document = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": words[0]},
    }
    path.write_text(json.dumps(document | settings))
    return path
