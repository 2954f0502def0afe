from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from huggingface_hub import hf_hub_download


@pytest.mark.download
def test_minilm_answers_tritons_client_as_onnx_runtime_does(server, graph):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph.add(Path(path).read_bytes())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    oracle = onnxruntime.InferenceSession(path, options)

    with triton.InferenceServerClient(server.address) as client:
        for shape in ((1, 16), (3, 37)):
            tokens = np.random.default_rng(0).integers(1000, 30000, shape)
            mask = np.ones(shape, np.int64)
            mask[-1, -3:] = 0
            feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": mask * 0}
            inputs = [
                triton.InferInput(name, shape, "INT64").set_data_from_numpy(array)
                for name, array in feeds.items()
            ]
            answer = client.infer(graph.name, inputs).as_numpy("last_hidden_state")
            (expected,) = oracle.run(None, feeds)
            assert np.linalg.norm(answer - expected) < 1e-4 * np.linalg.norm(expected)
    assert graph.get("/summary").json()["host_nodes"] == []
