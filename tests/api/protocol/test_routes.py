"""The protocol as Triton's own client uses it."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.small_models import SUM_AND_QUOTIENT, identity, scale


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def inputs(binary=True, dtype=np.float32, **values):
    arrays = {name: np.array(each, dtype) for name, each in values.items()}
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a, binary)
        for name, a in arrays.items()
    ]


def test_the_client_reads_health_metadata_and_configuration(client, graph):
    graph.add(scale())
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata(graph.name, "1")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    (output,) = client.get_model_config(graph.name)["output"]
    assert (output["data_type"], output["dims"]) == ("TYPE_FP32", [-1, 2])
    assert not client.is_model_ready("absent")


@pytest.mark.parametrize("binary", [True, False])
def test_only_the_requested_outputs_come_back_and_may_be_non_finite(client, graph, binary):
    graph.add(SUM_AND_QUOTIENT)
    wanted = [triton.InferRequestedOutput("quotient", binary)]
    result = client.infer(graph.name, inputs(binary, a=[0, 1, 4], b=[0, 0, 2]), outputs=wanted)
    np.testing.assert_array_equal(result.as_numpy("quotient"), [np.nan, np.inf, 2])
    assert result.as_numpy("sum") is None


@pytest.mark.parametrize(
    ("element_type", "dtype", "values"),
    [("float16", np.float16, [1.5]), ("bool", bool, [True, False]), ("string", object, ["", "é"])],
)
def test_other_datatypes_go_as_binary_and_as_json(client, graph, element_type, dtype, values):
    graph.add(identity(element_type))
    for binary in (True, False):
        wanted = [triton.InferRequestedOutput("y", binary)]
        y = client.infer(graph.name, inputs(binary, dtype, x=values), outputs=wanted).as_numpy("y")
        assert [v.decode() if isinstance(v, bytes) else v for v in y.tolist()] == values


@pytest.mark.parametrize(
    "extra",
    [
        {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate"},
        {"priority": 1, "timeout": 60_000_000},
        {"model_version": "1"},
    ],
)
def test_the_clients_other_arguments_work(client, graph, extra):
    graph.add(scale())
    result = client.infer(graph.name, inputs(x=[[1, 2]]), request_id="r1", **extra)
    assert (result.as_numpy("y").tolist(), result.get_response()["id"]) == ([[2, 4]], "r1")


def test_classification_gives_the_best_scores_with_their_indices(client, graph):
    graph.add(scale())
    wanted = [triton.InferRequestedOutput("y", class_count=1)]
    result = client.infer(graph.name, inputs(x=[[1, 2], [4, 3]]), outputs=wanted)
    assert result.as_numpy("y").tolist() == [[b"4.000000:1"], [b"8.000000:0"]]


def test_the_client_reads_errors_and_statistics(client, graph):
    graph.add(scale())
    client.infer(graph.name, inputs(x=[[1, 2]]))
    with pytest.raises(InferenceServerException, match=r"float32.*int32|int32.*float32"):
        client.infer(graph.name, inputs(dtype=np.int32, x=[[1, 2]]))
    with pytest.raises(InferenceServerException, match="no version 2"):
        client.infer(graph.name, inputs(x=[[1, 2]]), model_version="2")
    (stats,) = client.get_inference_statistics(graph.name)["model_stats"]
    assert (stats["inference_count"], stats["execution_count"]) == (1, 1)
    assert stats["inference_stats"]["fail"]["count"] == 1
    assert stats in client.get_inference_statistics()["model_stats"]


def test_a_model_in_another_session_is_loaded_and_unloaded_by_the_repository(server, client):
    server.http.post("/api/v1/sessions", json={"name": "team"})
    server.graph("m", "team").add(scale(), compile=False)
    assert not client.is_model_ready("team:m")
    client.load_model("team:m")
    entry = {"name": "team:m", "version": "1", "state": "READY", "reason": ""}
    assert entry in client.get_model_repository_index()
    client.unload_model("team:m")
    assert not client.is_model_ready("team:m")
    assert client.infer("team:m", inputs(x=[[1, 2]])).as_numpy("y").tolist() == [[2, 4]]
    assert client.is_model_ready("team:m")
