"""Generates text with GPT-2, whose key-value cache lives in variables on the server.

Each request sends only the new tokens. The conversations take turns, and each has its own cache.

Usage: pip install httpx huggingface_hub onnx safetensors tokenizers
       python generate_text.py [URL [PROMPT...]]
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence

import httpx
import numpy as np
import onnx
import onnx.parser

Weights = Mapping[str, np.ndarray]

HEAD_SIZE = 64
SESSION = "/api/v1/sessions/default"
GRAPH = SESSION + "/graphs/gpt2"

START = """
    seen = Shape<start = 1, end = 2>(past_k0)
    count = Shape(tokens)
    total = Add(seen, count)
    first = Squeeze(seen)
    end = Squeeze(total)
    positions = Range(first, end, one)
    columns = Range(zero, end, one)
    rows = Unsqueeze(positions, last)
    visible = LessOrEqual(columns, rows)
    words = Gather(wte_weight, tokens)
    places = Gather(wpe_weight, positions)
    x0 = Add(words, places)
"""
LAYER = """
    a{n} = LayerNormalization(x{n}, h_{n}_ln_1_weight, h_{n}_ln_1_bias)
    qkv{n} = Gemm(a{n}, h_{n}_attn_c_attn_weight, h_{n}_attn_c_attn_bias)
    split{n} = Reshape(qkv{n}, by_head)
    heads{n} = Transpose<perm = [1, 0, 2]>(split{n})
    q{n}, k{n}, v{n} = Split<num_outputs = 3>(heads{n})
    present_k{n} = Concat<axis = 1>(past_k{n}, k{n})
    present_v{n} = Concat<axis = 1>(past_v{n}, v{n})
    keys{n} = Transpose<perm = [0, 2, 1]>(present_k{n})
    products{n} = MatMul(q{n}, keys{n})
    scores{n} = Mul(products{n}, scale)
    masked{n} = Where(visible, scores{n}, hidden)
    shares{n} = Softmax(masked{n})
    mixed{n} = MatMul(shares{n}, present_v{n})
    by_token{n} = Transpose<perm = [1, 0, 2]>(mixed{n})
    joined{n} = Flatten(by_token{n})
    attended{n} = Gemm(joined{n}, h_{n}_attn_c_proj_weight, h_{n}_attn_c_proj_bias)
    y{n} = Add(x{n}, attended{n})
    b{n} = LayerNormalization(y{n}, h_{n}_ln_2_weight, h_{n}_ln_2_bias)
    wide{n} = Gemm(b{n}, h_{n}_mlp_c_fc_weight, h_{n}_mlp_c_fc_bias)
    bent{n} = Gelu<approximate = "tanh">(wide{n})
    narrow{n} = Gemm(bent{n}, h_{n}_mlp_c_proj_weight, h_{n}_mlp_c_proj_bias)
    x{after} = Add(y{n}, narrow{n})
"""
END = """
    newest = Gather(x{layers}, last)
    final = LayerNormalization(newest, ln_f_weight, ln_f_bias)
    logits = Gemm<transB = 1>(final, wte_weight)
    next_token = ArgMax<axis = 1, keepdims = 0>(logits)
"""


def cache_names(weights: Weights) -> list[str]:
    layers = sum(name.endswith("ln_1.weight") for name in weights)
    return [f"{kind}{layer}" for layer in range(layers) for kind in "kv"]


def empty_cache_shape(weights: Weights) -> list[int]:
    return [weights["wte.weight"].shape[1] // HEAD_SIZE, 0, HEAD_SIZE]


def decoder(weights: Weights) -> onnx.ModelProto:
    """One step of greedy decoding: new tokens and the cache so far, to the next token and cache."""
    names, (heads, _, size) = cache_names(weights), empty_cache_shape(weights)
    past = ", ".join(f"float[{heads}, past, {size}] past_{name}" for name in names)
    present = ", ".join(f"float[{heads}, all, {size}] present_{name}" for name in names)
    layers = len(names) // 2
    body = "".join(LAYER.format(n=n, after=n + 1) for n in range(layers))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]>
        gpt2 (int64[new] tokens, {past}) => (int64[1] next_token, {present}) <
            int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{-1}},
            int64[3] by_head = {{0, {3 * heads}, {size}}},
            float scale = {{{size**-0.5}}}, float hidden = {{-1e30}}
        > {{ {START} {body} {END.format(layers=layers)} }}"""
    )
    used = {name for node in model.graph.node for name in node.input}
    for name, array in weights.items():
        if (plain := name.replace(".", "_")) in used:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, plain))
    return model


def deploy(http: httpx.Client, weights: Weights) -> None:
    """The variables hold what each new sequence starts from: an empty cache."""
    names = cache_names(weights)
    empty = {name: {"shape": empty_cache_shape(weights)} for name in names}
    http.patch(SESSION + "/variables", json={"variables": empty}).raise_for_status()
    options = {
        "read_variables": {f"past_{name}": name for name in names},
        "write_variables": {f"present_{name}": name for name in names},
    }
    form = {"model": decoder(weights).SerializeToString(), "options": json.dumps(options)}
    http.put(GRAPH, params={"wait": True}, files=form).raise_for_status()
    # An empty cache takes a variant of its own, which the first caller need not wait for.
    example = {"inputs": {"tokens": [0, 0]}}
    http.post(GRAPH + "/compile", params={"wait": True}, json=example).raise_for_status()


def generate(http: httpx.Client, sequence: str, prompt: Sequence[int], count: int) -> Iterator[int]:
    tokens = list(prompt)
    for step in range(count):
        request = {
            "inputs": {"tokens": tokens},
            "sequence_id": sequence,
            "sequence_start": step == 0,
            "sequence_end": step == count - 1,
        }
        answer = http.post(GRAPH + "/run", json=request).raise_for_status()
        tokens = answer.json()["outputs"]["next_token"]
        yield tokens[0]


def converse(http: httpx.Client, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    """The tokens that follow each prompt. The conversations take turns, a token at a time."""
    streams = [generate(http, f"talk-{n}", prompt, count) for n, prompt in enumerate(prompts)]
    return [list(tokens) for tokens in zip(*zip(*streams, strict=True), strict=True)]


def pretrained() -> Weights:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    return {name.removeprefix("transformer."): array for name, array in stored.items()}


def main(url: str = "http://127.0.0.1:8000", *prompts: str) -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    prompts = prompts or ("The kiln was hot, and", "My favourite thing about the sea is")
    tokenizer = Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x encodes only after this step.
        tokenizer = tokenizer.compile()
    with httpx.Client(base_url=url, timeout=600) as http:
        deploy(http, pretrained())
        replies = converse(http, [tokenizer.encode(prompt).ids for prompt in prompts], 24)
    for prompt, tokens in zip(prompts, replies, strict=True):
        print(repr(prompt + tokenizer.decode(tokens)))


if __name__ == "__main__":
    main(*sys.argv[1:])
