"""The route that a careful user would write: `python -m ...fastapi_peer PORT MODEL_FILE...`.

It validates nothing, logs nothing, and runs the model on the event loop to save a thread hop.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.oracle import open_session, output_names
from benchmarks.serving.protocol import LENGTH_HEADER, decode, encode


def create_app(paths: Sequence[Path]) -> FastAPI:
    """Serves each model under the name of its folder."""
    sessions = {path.parent.name: open_session(path) for path in paths}
    names = {model: output_names(session) for model, session in sessions.items()}
    app = FastAPI()

    @app.post("/v2/models/{model}/infer")
    async def infer(model: str, request: Request) -> Response:
        inputs = decode("inputs", await request.body(), request.headers)
        outputs = dict(zip(names[model], sessions[model].run(names[model], inputs), strict=True))
        message = encode("outputs", outputs, binary=LENGTH_HEADER in request.headers)
        return Response(message.body, headers=message.headers)

    @app.get("/v2/health/live")
    @app.get("/v2/models/{model}/ready")
    async def ready() -> None:
        """The models are loaded before the port opens."""

    return app


if __name__ == "__main__":
    port, *files = sys.argv[1:]
    uvicorn.run(create_app(list(map(Path, files))), port=int(port), access_log=False)
