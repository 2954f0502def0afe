"""Starts each server on a loopback port, with the models ready, and stops it again."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.zoo.store import Model

GRAPHKILN = "Graphkiln"
FASTAPI = "FastAPI"
MLSERVER = "MLServer"

_HOST = "127.0.0.1"
_REPOSITORY = Path(__file__).parents[2]
_START_SECONDS = 120


@dataclass(frozen=True)
class Server:
    name: str
    client: httpx.Client
    process: psutil.Popen
    log: Path

    @property
    def takes_binary(self) -> bool:
        return self.name != MLSERVER

    def cpu_seconds(self) -> float:
        """Processor time of the server and all its workers, ended ones included."""
        total = 0.0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def wait_for(self, route: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.client.get(route).is_success:
                    return
            time.sleep(0.1)
        raise SystemExit(f"{self.name} never answered {route}. Its log:\n{self.log.read_text()}")

    def require_success(self, response: httpx.Response) -> None:
        if not response.is_success:
            status = f"{response.status_code} to {response.url.path}"
            raise SystemExit(f"{self.name} answered {status}: {response.text[:500]}")


@contextmanager
def graphkiln(models: Sequence[Model]) -> Iterator[Server]:
    """Graphkiln with default settings."""
    (port,) = _free_ports(1)
    program = str(Path(sysconfig.get_path("scripts"), "graphkiln"))
    with _scratch() as folder:
        command = [program, "serve", "--port", str(port), "--data-dir", str(folder / "data")]
        with _running(GRAPHKILN, command, port, folder) as server:
            for model in models:
                _upload(server, model)
            yield server


def _upload(server: Server, model: Model) -> None:
    path = model.prepare()
    with ExitStack() as stack:
        parts = [
            ("model" if file == path else "external_data", stack.enter_context(file.open("rb")))
            for file in sorted(path.parent.iterdir())
        ]
        route = f"/api/v1/sessions/default/graphs/{model.name}"
        server.require_success(server.client.put(route, params={"wait": True}, files=parts))


@contextmanager
def fastapi(models: Sequence[Model]) -> Iterator[Server]:
    (port,) = _free_ports(1)
    files = [str(model.prepare()) for model in models]
    command = [sys.executable, "-m", f"{__package__}.fastapi_peer", str(port), *files]
    with _scratch() as folder, _running(FASTAPI, command, port, folder) as server:
        yield server


@contextmanager
def mlserver(program: Path, models: Sequence[Model]) -> Iterator[Server]:
    """MLServer with no access log and no hop to a worker process."""
    port, grpc_port, metrics_port = _free_ports(3)
    settings = {
        "host": _HOST,
        "http_port": port,
        "grpc_port": grpc_port,
        "metrics_port": metrics_port,
        "parallel_workers": 0,
        "debug": False,
    }
    with _scratch() as folder:
        (folder / "settings.json").write_text(json.dumps(settings))
        for model in models:
            description = {
                "name": model.name,
                "implementation": f"{__package__}.mlserver_peer.OnnxModel",
                "parameters": {"uri": str(model.prepare())},
            }
            (folder / model.name).mkdir()
            (folder / model.name / "model-settings.json").write_text(json.dumps(description))
        with _running(MLSERVER, [program, "start", folder], port, folder) as server:
            for model in models:
                server.wait_for(f"/v2/models/{model.name}/ready")
            yield server


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="graphkiln-benchmark-") as folder:
        yield Path(folder)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def _running(name: str, command: Sequence[str | Path], port: int, folder: Path) -> Iterator[Server]:
    log = folder / "server.log"
    with log.open("wb") as output:
        process = psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(_REPOSITORY)},
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        address = f"http://{_HOST}:{port}"
        with httpx.Client(base_url=address, timeout=_START_SECONDS, trust_env=False) as client:
            server = Server(name, client, process, log)
            server.wait_for("/v2/health/live")
            yield server
    finally:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            process.terminate()
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
