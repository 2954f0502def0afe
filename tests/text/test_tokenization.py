"""The built-in tokenizer, in a server for each supported release of `tokenizers`."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.flow.client import FlowClient
from tests.live_server import LiveServer
from tests.text.tokenizer_files import TOKENIZERS_RELEASES, select_tokenizers, write_tokenizer

WORDS = ["unknown", "a", "b", "c", "d", "e", "f", "pad", "start", "end"]
TEMPLATE = {"type": "BertProcessing", "cls": ["start", 8], "sep": ["end", 9]}
LEFT_TRUNCATION = {"direction": "Left", "max_length": 7, "strategy": "LongestFirst", "stride": 3}
LEFT_PADDING = {
    "strategy": {"Fixed": 16},
    "direction": "Left",
    "pad_to_multiple_of": 4,
    "pad_id": 7,
    "pad_type_id": 1,
    "pad_token": "pad",
}
PORTS = ("input_ids", "attention_mask", "token_type_ids")


@pytest.fixture(scope="module", params=TOKENIZERS_RELEASES)
def flow(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        select_tokenizers(request.param, monkeypatch)
        with LiveServer(tmp_path_factory.mktemp("tokenizer") / "data") as server:
            yield FlowClient(server.http, "tokenize")


@pytest.fixture
def write_file(tmp_path):
    return lambda **settings: write_tokenizer(
        tmp_path / "tokenizer.json", WORDS, post_processor=TEMPLATE, **settings
    )


def put_tokenizer(flow, path, **params):
    stage = {"function": "tokenizer", "files": {"tokenizer": "t.json"}, "params": params}
    definition = {
        "inputs": ["text"],
        "nodes": {"tokenize": stage | {"inputs": {"text": "text"}}},
        "outputs": {port: f"tokenize.{port}" for port in PORTS},
    }
    form = {"definition": json.dumps(definition), "files": ("t.json", Path(path).read_bytes())}
    return flow.http.put(flow.path, params={"wait": True}, files=form)


def tokenize_texts(flow, path, texts, **params):
    put_tokenizer(flow, path, **params).raise_for_status()
    return flow.run(text=texts)


@pytest.mark.parametrize(
    ("truncation", "params", "expected"),
    [
        (LEFT_TRUNCATION, {}, [8, 2, 3, 4, 5, 6, 9]),
        (LEFT_TRUNCATION, {"max_length": 4}, [8, 5, 6, 9]),
        (LEFT_TRUNCATION, {"max_length": 1, "special_tokens": False}, [6]),
        (None, {"max_length": 4}, [8, 1, 2, 9]),
    ],
)
def test_max_length_keeps_the_truncation_side(flow, write_file, truncation, params, expected):
    outputs = tokenize_texts(flow, write_file(truncation=truncation), ["a b c d e f"], **params)
    assert outputs["input_ids"] == [expected]


def test_max_length_keeps_the_truncation_strategy(flow, write_file):
    path = write_file(truncation=LEFT_TRUNCATION | {"strategy": "OnlySecond"})
    assert tokenize_texts(flow, path, ["a b"], max_length=4)["input_ids"] == [[8, 1, 2, 9]]
    response = flow.post("/run", json={"inputs": {"text": ["a b c"]}})
    assert "Second sequence not provided" in response.json()["detail"]


def test_padding_keeps_the_side_ids_and_multiple(flow, write_file):
    assert tokenize_texts(
        flow, write_file(padding=LEFT_PADDING), ["a b c d", ""], max_length=5
    ) == {
        "input_ids": [[7, 7, 7, 8, 1, 2, 3, 9], [7, 7, 7, 7, 7, 7, 8, 9]],
        "attention_mask": [[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1, 1]],
        "token_type_ids": [[1, 1, 1, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0, 0]],
    }


def test_max_length_below_the_special_token_count_is_refused(flow, write_file):
    response = put_tokenizer(flow, write_file(), max_length=1)
    assert response.status_code == 422
    assert "max_length=1 is less than the 2 special tokens" in response.json()["detail"]


@pytest.mark.download
@pytest.mark.parametrize(
    ("model", "max_length", "expected"),
    [
        (
            "sentence-transformers/all-MiniLM-L6-v2",
            4,
            [[101, 7592, 2088, 102], [101, 7592, 102, 0]],
        ),
        ("openai-community/gpt2", 2, [[15496, 995], [15496, 0]]),
        ("FacebookAI/xlm-roberta-base", 4, [[0, 35378, 8999, 2], [0, 35378, 2, 1]]),
    ],
)
def test_published_tokenizer_gives_its_vocabulary_ids(flow, model, max_length, expected):
    path = hf_hub_download(model, "tokenizer.json")
    outputs = tokenize_texts(flow, path, ["Hello world, again", "Hello"], max_length=max_length)
    assert outputs["input_ids"] == expected


@pytest.mark.parametrize(
    ("words", "pad_id"),
    [(["<pad>", "b"], 2), (["b", "[PAD]"], 3), (["[PAD]", "<pad>"], 3), (["b", "c"], 0)],
)
def test_file_without_padding_settings_pads_with_its_pad_token(flow, tmp_path, words, pad_id):
    path = write_tokenizer(tmp_path / "tokenizer.json", ["unknown", "a", *words])
    outputs = tokenize_texts(flow, path, ["a a", "a"])
    assert outputs["input_ids"] == [[1, 1], [1, pad_id]]
    assert outputs["attention_mask"] == [[1, 1], [1, 0]]
