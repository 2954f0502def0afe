"""Serves MiniLM as a flow, and prints the embedding of each sentence as a line of JSON.

graphkiln serve --functions-dir examples/flows/functions
python examples/flows/embed.py http://localhost:8000 "A sentence." "And another."
"""

import sys
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download

MODEL = "Xenova/all-MiniLM-L6-v2"

url, *sentences = sys.argv[1:]
with httpx.Client(base_url=f"{url}/api/v1/sessions/default", timeout=300) as session:
    model = Path(hf_hub_download(MODEL, "onnx/model.onnx"))
    session.put("/graphs/minilm?wait=true", content=model.read_bytes()).raise_for_status()

    form = {
        "definition": Path(__file__).with_name("embed.json").read_bytes(),
        "files": ("tokenizer.json", Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes()),
    }
    session.put("/flows/embed?wait=true", files=list(form.items())).raise_for_status()

    answer = session.post("/flows/embed/run", json={"inputs": {"sentences": sentences}})
    print(*answer.raise_for_status().json()["outputs"]["embeddings"], sep="\n")
