import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from api.openapi_examples import readable_answers
from tests.api.examples import ROOT, answers, body_of, misfit, operations
from tests.live_server import expect_problem
from tests.tools import find_tool

RECORD = "Run `python -m tests.api.examples`, and commit api/openapi_answers.json."


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def test_a_client_is_generated_without_warnings_and_gets_a_result(server, tmp_path):
    folder = Path(sys.prefix) / "client-generator/bin"
    generator = find_tool("openapi-python-client", folder=folder)
    environment = os.environ | {"PATH": str(folder), "PYTHONPATH": str(tmp_path)}
    command = [generator, "generate", "--url", f"{server.url}/openapi.json", "--fail-on-warning"]
    command += ["--meta", "none", "--output-path", tmp_path / "graphkiln_client"]
    subprocess.run(command, check=True, env=environment, cwd=tmp_path)
    example = [folder / "python", ROOT / "examples/generated_client.py", server.url]
    assert subprocess.check_output(example, env=environment, text=True) == "[[3.0, 4.5]]\n"


def test_every_operation_has_a_plain_id_typed_bodies_and_typed_errors(document):
    for name, operation in operations(document).items():
        responses = operation["responses"]
        assert re.fullmatch(r"[a-z]+(_[a-z]+)*", name)
        assert {"4XX", "5XX"} < responses.keys(), name
        bodies = [body for status, body in responses.items() if status != "204"]
        for body in [*bodies, *filter(None, [operation.get("requestBody")])]:
            assert all(content["schema"] for content in body["content"].values()), name


def example_problem(document, described):
    if "example" not in described:
        return "there is no example"
    return misfit(document, described["schema"], described["example"])


def test_every_call_has_an_example_that_fits_its_schema(document):
    for name, operation in operations(document).items():
        for parameter in operation.get("parameters", ()):
            problem = parameter["required"] and example_problem(document, parameter)
            advice = "Give it a value in api/openapi_examples.py."
            assert not problem, f"The parameter {parameter['name']} of {name}: {problem}. {advice}"
        body = operation.get("requestBody", {"content": {}})["content"].get("application/json")
        problem = body and example_problem(document, body)
        advice = "Give its schema's name an entry in _BODIES, in api/openapi_examples.py."
        assert not problem, f"The body of {name}: {problem}. {advice}"


def test_every_answer_has_an_example_that_fits_its_schema(document):
    for name, operation in operations(document).items():
        for content in readable_answers(operation):
            problem = example_problem(document, content)
            assert not problem, f"The answer of {name}: {problem}. {RECORD}"
    schemas = document["components"]["schemas"]
    for error in ("Problem", "ProtocolError"):
        assert misfit(document, schemas[error], *schemas[error]["examples"]) is None


def test_every_example_call_succeeds_with_an_answer_that_fits_its_schema(document, start_server):
    for name, response in answers(start_server(), document).items():
        advice = "Correct its example, or prepare what it needs in tests/api/examples.py."
        assert response.is_success, f"{name} answered {response.text}. {advice}"
        for content in readable_answers(operations(document)[name]):
            assert misfit(document, content["schema"], body_of(response)) is None, name


def test_the_document_has_the_run_routes_unique_ids_and_no_dangling_reference(document):
    paths = document["paths"]
    assert "post" in paths["/api/v1/sessions/{session}/graphs/{graph}/run"]
    assert "post" in paths["/v2/models/{model}/versions/{version}/infer"]
    ids = [operation["operationId"] for path in paths.values() for operation in path.values()]
    assert len(ids) == len(set(ids))
    referenced = set(re.findall(r'#/components/schemas/([^"]+)', json.dumps(document)))
    assert referenced <= document["components"]["schemas"].keys()


def test_unknown_paths_methods_and_parameters_get_problem_json(server):
    expect_problem(server.http.get("/api/v1/nothing"), 404, "not_found")
    expect_problem(server.http.put("/api/v1/jobs"), 405, "method_not_allowed")
    expect_problem(server.http.get("/api/v1/jobs?limit=0"), 422, "invalid_request", "limit")
