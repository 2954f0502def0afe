"""`graphkiln add`: default names, and Triton repositories."""

import itertools
import json
from pathlib import Path

import pytest

from tests.flow.client import definition
from tests.flow.client import graph as graph_node
from tests.small_models import UNKNOWN_OPERATOR, scale

_numbers = itertools.count()


@pytest.fixture
def session(server):
    name = f"added-{next(_numbers)}"
    server.http.post("/api/v1/sessions", json={"name": name}).raise_for_status()
    yield name
    server.http.delete(f"/api/v1/sessions/{name}?force=true").raise_for_status()


@pytest.fixture
def add(cli, session):
    return lambda *words, code=0: cli("add", *words, "--session", session, code=code)


@pytest.fixture
def get_factors(server, session):
    """For each version of a model and for None, the factor that it multiplies by."""

    def infer(path):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}]
        return server.http.post(f"{path}/infer", json={"inputs": inputs}).json()["outputs"][0][
            "data"
        ][0]

    def get(name):
        path = f"/v2/models/{session}:{name}"
        versions = server.http.get(path).json()["versions"]
        return {None: infer(path)} | {int(n): infer(f"{path}/versions/{n}") for n in versions}

    return get


def write_files(files):
    """An integer stands for a model that multiplies by it."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        content = scale(content) if isinstance(content, int) else content
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("cls_猫.onnx", "cls_犬.onnx", "cls_-"),
        ("a/output/model.onnx", "b/output/model.onnx", "output"),
        ("net (1).onnx", "net [1].onnx", "net-1-"),
        ("my net.onnx", "my-net.onnx", "my-net"),
        ("a/resnet.onnx", "b/resnet.onnx", "resnet"),
        ("years/2023.onnx", "years/2024.onnx", "years"),
    ],
)
def test_another_file_with_the_same_default_name_needs_a_name(
    add, get_factors, first, second, name
):
    write_files({first: 2, second: 3})
    add(first)
    assert "--name" in add(second, code=2)
    assert get_factors(name) == {None: 2, 1: 2}


def test_retrained_file_makes_a_new_version(add, get_factors, tmp_path):
    write_files({"a/output/model.onnx": 2, "b/output/model.onnx": 4})
    add("a/output/model.onnx")
    write_files({"a/output/model.onnx": 3})
    assert "version 2 is compiled" in add(f"{tmp_path}/b/../a/output")
    add("b/output/model.onnx", "--name", "output")
    assert get_factors("output") == {None: 4, 1: 2, 2: 3, 3: 4}
    assert f"{tmp_path}/b/output/model.onnx" in add("a/output/model.onnx", code=2)


def test_graph_without_a_source_is_continued_only_under_a_distinctive_name(add, server, session):
    write_files({"resnet.onnx": 2, "output/model.onnx": 2, "cls_猫.onnx": 2})
    for name in ("resnet", "output", "cls_-"):
        server.graph(name, session).add(scale(), compile=False)
    assert "version 2" in add("resnet.onnx")
    assert "--name" in add("output/model.onnx", code=2)
    assert "--name" in add("cls_猫.onnx", code=2)


def test_another_flow_file_with_the_same_name_needs_a_name(cli, graph):
    graph.add(scale())
    text = json.dumps(definition(a=graph_node(graph.name)))
    write_files({"a/added-flow.json": text, "b/added-flow.json": text})
    cli("flow", "add", "a/added-flow.json")
    assert "--name" in cli("flow", "add", "b/added-flow.json", code=2)
    assert cli("flow", "add", "a/added-flow.json", "--json")["version"] == 2
    cli("flow", "remove", "added-flow")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, {None: 4, 10: 4}),
        ("version_policy: { specific: { versions: [1] } }", {None: 2, 1: 2}),
        ("version_policy { latest { num_versions: 2 } }", {None: 4, 9: 3, 10: 4}),
        ("version_policy: { all: {} }", {None: 4, 1: 2, 9: 3, 10: 4}),
    ],
)
def test_versions_have_tritons_numbers_and_follow_its_policy(add, get_factors, config, expected):
    write_files(
        {f"repo/m/{n}/model.onnx": f for n, f in (("1", 2), ("9", 3), ("10", 4), ("011", 5))}
    )
    write_files({"repo/m/config.pbtxt": config} if config else {})
    add("repo")
    assert get_factors("m") == expected
    assert "is unchanged" in add("repo/m")
    assert get_factors("m") == expected


def test_changed_policy_changes_the_version_that_serves(add, get_factors):
    write_files({"repo/m/1/model.onnx": 2, "repo/m/2/model.onnx": 3})
    add("repo")
    for number, factor in ((1, 2), (2, 3)):
        write_files(
            {"repo/m/config.pbtxt": f"version_policy {{ specific {{ versions: {number} }} }}"}
        )
        assert f"version {number} is now pinned" in add("repo")
        assert get_factors("m") == {None: factor, 1: 2, 2: 3}
    write_files({"elsewhere/m/3/model.onnx": 4})
    assert "version 2 is pinned" in add("elsewhere")
    write_files({"elsewhere/m/3/model.onnx": 5})
    assert "Version 3 of 'm' exists" in add("elsewhere", code=1)


def test_every_model_of_a_repository_is_added(add, cli, session, get_factors):
    write_files(
        {
            "repo/stray.onnx": 9,
            "repo/2024/1/model.onnx": 2,
            "repo/model/0/model.onnx/model.onnx": 3,
            "repo/named/config.pbtxt": 'default_model_filename: "best.onnx"',
            "repo/named/1/best.onnx": 4,
            "repo/named/1/model.onnx": 9,
            "repo/named/old.onnx": 9,
            "repo/docs/README.md": "",
        }
    )
    assert "Skipping repo/stray.onnx" in add("repo")
    names = [graph["name"] for graph in cli("list", "--session", session, "--json")]
    assert {name: get_factors(name)[None] for name in names} == {"2024": 2, "model": 3, "named": 4}


def test_each_model_that_is_not_added_is_named_and_fails_the_command(add, get_factors):
    failing = {
        "repo/broken/1/model.onnx": UNKNOWN_OPERATOR,
        "repo/empty/config.pbtxt": "",
        "repo/malformed/config.pbtxt": "version_policy {",
        "repo/missing/config.pbtxt": "version_policy { specific { versions: [1, 2] } }",
        "repo/python/config.pbtxt": 'backend: "python"',
        "repo/tensorrt/1/model.plan": "",
        "repo/猫/2/model.onnx": 3,
    }
    write_files(failing)
    write_files({f"repo/{name}/1/model.onnx": 2 for name in ("good", "missing", "python", "犬")})
    directories = ", ".join("/".join(path.split("/")[:2]) for path in failing)
    assert f"7 of 9 models failed: {directories}." in add("repo", code=1)
    assert get_factors("good") == get_factors("missing") == {None: 2, 1: 2}


def test_directory_of_plain_models_adds_them_all(add, get_factors):
    write_files({"models/top.onnx": 2, "models/a/model.onnx": 3})
    add("models")
    assert (get_factors("top")[None], get_factors("a")[None]) == (2, 3)
    write_files({"models/2024/model.onnx": 4})
    assert "own path" in add("models", code=2)


@pytest.mark.parametrize(
    "words",
    [
        ("-O", "gears=[1]", "-O", "gears=[8]"),
        ("-O", 'input_shapes={"x": [1, 2], "x": [3, 2]}'),
        ("--name", ""),
        ("--session", ""),
        ("--name", "default:m", "--session", "other"),
    ],
)
def test_ambiguous_command_line_is_refused(cli, server, words):
    write_files({"ambiguous.onnx": 2})
    cli("add", "ambiguous.onnx", *words, code=2)
    assert server.graph("ambiguous").get().status_code == 404


def test_triton_models_with_the_same_default_name_need_a_name(add, get_factors):
    write_files({"cls_猫/1/model.onnx": 2, "cls_犬/1/model.onnx": 3})
    add("cls_猫")
    assert "--name" in add("cls_犬", code=2)
    assert get_factors("cls_-") == {None: 2, 1: 2}
