"""A `graphkiln serve` process, and shorthands for calling it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

PATIENCE_SECONDS = 120


def eventually(probe):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def _has_stopped(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return True


def serve_command(data_dir, program=None):
    program = program or Path(sys.executable).parent / "graphkiln"
    return [program, "serve", "--port", "0", "--data-dir", data_dir]


def environment(**settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("GRAPHKILN_")}
    settings = {"check_graphs": 1} | settings
    return inherited | {f"GRAPHKILN_{name.upper()}": str(v) for name, v in settings.items()}


def expect_problem(response, status, code, *words):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["code"] == code, response.text
    for word in words:
        assert word in response.json()["detail"]


class LiveServer:
    def __init__(self, data_dir, program=None, **settings):
        self.data_dir = data_dir
        self._log = data_dir.parent / "server.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                serve_command(data_dir, program),
                env=environment(**settings),
                stderr=log,
                cwd=data_dir.parent,
            )
        self.url = eventually(self._announced_url)
        self.address = self.url.removeprefix("http://")
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        eventually(lambda: self.http.get("/v2/health/ready").is_success)

    def _announced_url(self):
        assert self.process.poll() is None, self._log.read_text()
        match = re.search(r"Serving on (\S+)", self._log.read_text())
        return match and match[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
        assert "Traceback" not in self._log.read_text(), self._log.read_text()

    def graph(self, name, session="default"):
        return GraphClient(self.http, session, name)

    def job(self, job, wait=True):
        return self.http.get(f"/api/v1/jobs/{job['id']}", params={"wait": wait}).json()

    def stored_files(self):
        return {path.name for path in (self.data_dir / "files").iterdir()}

    def workers(self, module=""):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if module in " ".join(child.cmdline()):
                    found.append(child)
        return found

    @contextlib.contextmanager
    def paused(self, module):
        """Freeze this server's executor or compile workers, so that work waits for certain."""
        workers = eventually(lambda: self.workers(module))
        for worker in workers:
            worker.suspend()
        eventually(lambda: all(map(_has_stopped, workers)))
        try:
            yield workers
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.resume()

    def await_waiting(self, graph, count):
        line = f'graphkiln_waiting_requests{{graph="{graph.name}",session="default",version="1"}}'
        eventually(lambda: f"{line} {count}.0" in self.http.get("/metrics").text)


class GraphClient:
    def __init__(self, http, session, name):
        self.http = http
        self.name = name
        self.path = f"/api/v1/sessions/{session}/graphs/{name}"

    def put(self, model, options=None, **params):
        params = {"wait": True} | params
        if options is None:
            return self.http.put(self.path, content=model, params=params)
        form = {"options": json.dumps(options)}
        return self.http.put(self.path, files={"model": model}, data=form, params=params)

    def add(self, model, options=None, **params):
        response = self.put(model, options, **params)
        assert response.status_code == 201, response.text
        return response.json()

    def get(self, suffix="", **params):
        return self.http.get(self.path + suffix, params=params)

    def post(self, suffix, **request):
        return self.http.post(self.path + suffix, **request)

    def patch(self, **options):
        return self.http.patch(self.path, json={"options": options})

    def delete(self, suffix="", **params):
        return self.http.delete(self.path + suffix, params=params)

    def try_run(self, **inputs):
        return self.post("/run", json={"inputs": inputs})

    def run(self, **inputs):
        response = self.try_run(**inputs)
        assert response.status_code == 200, response.text
        return response.json()["outputs"]

    @property
    def state(self):
        return self.get().json()["state"]


class SessionClient:
    def __init__(self, server, name="default"):
        self.server = server
        self.name = name
        self.path = f"/api/v1/sessions/{name}"

    def graph(self, name, model=None, **options):
        graph = self.server.graph(name, self.name)
        if model:
            graph.add(model, options)
        return graph

    def get(self, suffix, **params):
        return self.server.http.get(self.path + suffix, params=params)

    def put(self, suffix, **document):
        return self.server.http.put(self.path + suffix, json=document)

    def send(self, method, suffix, content=None, **params):
        return self.server.http.request(method, self.path + suffix, content=content, params=params)

    def delete(self, suffix, **params):
        return self.send("DELETE", suffix, **params)
