import numpy as np

from examples import generate_text as example
from tests.oracle import normal, oracle

WIDTH, VOCABULARY = 128, 97
SCALES = {"wpe": 2, "wte": 1, "ln_1": 0.7, "ln_2": 0.7, "ln_f": 1}


def seeded_weights(layers=2):
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (64, WIDTH)}
    parts = {"ln_f": (WIDTH,)}
    for n in range(layers):
        parts |= {f"h.{n}.ln_1": (WIDTH,), f"h.{n}.ln_2": (WIDTH,)}
        parts |= {f"h.{n}.attn.c_attn": (WIDTH, 3 * WIDTH), f"h.{n}.attn.c_proj": (WIDTH, WIDTH)}
        parts |= {f"h.{n}.mlp.c_fc": (WIDTH, 4 * WIDTH), f"h.{n}.mlp.c_proj": (4 * WIDTH, WIDTH)}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {
        name: normal(*shape, seed=seed) * SCALES.get(name.split(".")[-2], 0.1)
        if name.endswith("weight")
        else normal(*shape, seed=seed) / 100
        for seed, (name, shape) in enumerate(shapes.items())
    }


def plain_greedy_tokens(weights, prompt, count):
    """By ONNX Runtime, with no cache: each step reads the whole text so far."""
    run, tokens = oracle(example.decoder(weights)), list(prompt)
    empty = np.zeros(example.empty_cache_shape(weights), np.float32)
    nothing = {f"past_{name}": empty for name in example.cache_names(weights)}
    for _ in range(count):
        tokens += run({"tokens": np.array(tokens), **nothing})["next_token"].tolist()
    return tokens[len(prompt) :]


def test_two_interleaved_conversations_match_the_greedy_tokens_of_plain_runs(server):
    weights, prompts = seeded_weights(), [[5, 17, 3, 60], [88, 2]]
    expected = [plain_greedy_tokens(weights, prompt, 20) for prompt in prompts]
    assert min(len(set(tokens)) for tokens in expected) > 8
    assert plain_greedy_tokens(weights, [6, *prompts[0][1:]], 20) != expected[0]
    example.deploy(server.http, weights)
    assert example.converse(server.http, prompts, 20) == expected
    summary = server.graph("gpt2").get("/summary").json()
    assert (summary["engines"]["host"], summary["compilations"]) == (0, 2)
    assert server.http.get(example.SESSION + "/sequences").json()["total"] == 0
    server.graph("gpt2").delete()
    for name in example.cache_names(weights):
        server.http.delete(f"{example.SESSION}/variables/{name}").raise_for_status()
