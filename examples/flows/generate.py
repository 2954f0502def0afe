"""Serves a decoder as a flow, and prints its continuation of a prompt as the tokens come.

python examples/flows/export_gpt2.py gpt2
graphkiln serve --functions-dir examples/flows/functions
python examples/flows/generate.py http://localhost:8000 gpt2 "The kiln was"
"""

import sys
from pathlib import Path

import httpx

url, folder, prompt = sys.argv[1:]
with httpx.Client(base_url=f"{url}/api/v1/sessions/default", timeout=300) as session:
    model = Path(folder, "decoder.onnx").read_bytes()
    session.put("/graphs/decoder?wait=true", content=model).raise_for_status()

    form = {
        "definition": Path(__file__).with_name("generate.json").read_bytes(),
        "files": ("tokenizer.json", Path(folder, "tokenizer.json").read_bytes()),
    }
    session.put("/flows/generate?wait=true", files=list(form.items())).raise_for_status()

    fed = session.post("/flows/generate/feed", json={"inputs": {"prompt": prompt}})
    transaction = fed.raise_for_status().json()
    while True:
        result = session.post("/flows/generate/fetch", json=transaction).raise_for_status().json()
        if "error" in result:
            sys.exit(result["error"]["detail"])
        print(*result["outputs"].get("text", ["\n"]), end="", flush=True)
        if result["last"]:
            break
