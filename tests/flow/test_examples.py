import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.flow.client import FlowClient
from tests.live_server import LiveServer
from tests.small_models import text_model
from tests.text.tokenizer_files import TOKENIZERS_RELEASES, select_tokenizers, write_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples/flows"


def output_of(script, server, *arguments):
    command = [sys.executable, EXAMPLES / script, server.url, *arguments]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("release", TOKENIZERS_RELEASES)
def test_the_generation_example_streams_tokens_and_survives_a_restart(
    tmp_path, monkeypatch, release
):
    select_tokenizers(release, monkeypatch)
    write_tokenizer(tmp_path / "tokenizer.json", ["<|endoftext|>", "one", "two", "three", "four"])
    successors = ", ".join(map(str, np.roll(np.eye(5), 1, axis=1).ravel()))
    counting = f"""next (int64[1, L] input_ids) => (float[1, L, 5] logits)
        <float[5, 5] table = {{{successors}}}> {{ logits = Gather(table, input_ids) }}"""
    (tmp_path / "decoder.onnx").write_bytes(text_model(counting))

    with LiveServer(tmp_path / "data", functions_dir=EXAMPLES / "functions") as server:
        assert output_of("generate.py", server, tmp_path, "one") == " two three four\n"
    with LiveServer(tmp_path / "data", functions_dir=EXAMPLES / "functions") as server:
        answer = FlowClient(server.http, "generate").run(prompt="one two")
        assert answer == {"token": [3, 4], "text": [" three", " four"]}


@pytest.mark.download
def test_the_embedding_example_matches_sentence_transformers(start_server):
    """The file has `SentenceTransformer("all-MiniLM-L6-v2").encode(sentences)`."""
    server = start_server(functions_dir=EXAMPLES / "functions")
    with np.load(Path(__file__).with_name("minilm_embeddings.npz")) as reference:
        lines = output_of("embed.py", server, *reference["sentences"]).splitlines()
        error = np.abs([json.loads(line) for line in lines] - reference["embeddings"]).max()
    assert error < 1e-4
