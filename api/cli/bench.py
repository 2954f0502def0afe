"""The command that measures a graph's throughput and latency, as a client sees them."""

import http.client
import math
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Annotated

import httpx
import typer

from api.cli.client import DEFAULT_URL, GraphArgument, ServerOption, checked, connected, path_of
from api.cli.inputs import InputsArgument, body_of, sample_body
from api.cli.reports import PANEL
from api.cli.terminal import JsonOption, fail, print_json, print_table, progress_bar
from api.dashboard.filters import duration, number

commands = typer.Typer()

_PERCENTILES = (50, 90, 99)
_TICK_SECONDS = 0.1


@commands.command(rich_help_panel=PANEL)
def bench(
    graph: GraphArgument,
    inputs: InputsArgument = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to measure.")] = 5,
    warm_up: Annotated[float, typer.Option(min=0, help="Seconds that do not count.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="Requests in flight.")] = 1,
    url: ServerOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Measure throughput and latency, on the given inputs or else on generated ones."""
    with connected(url) as client:
        path = path_of(graph)
        body = body_of(inputs) if inputs else sample_body(client, path)
        headers = {"accept": "application/x-npz"}
        request = client.http.build_request("POST", path + "/run", headers=headers, **body)
        request.read()
        checked(client.http.send(request))
        _measure(request, warm_up, concurrency, "warm up")
        latencies, failures, took = _measure(request, seconds, concurrency, f"bench {graph}")
    if not latencies:
        fail(f"All {failures:,} requests failed.")
    ranked = {f"p{p}": latencies[math.ceil(len(latencies) * p / 100) - 1] for p in _PERCENTILES}
    latency = {"mean": statistics.fmean(latencies), **ranked, "max": latencies[-1]}
    rate = len(latencies) / took
    if as_json:
        counts = {"requests": len(latencies), "failures": failures, "concurrency": concurrency}
        print_json(counts | {"seconds": took, "per_second": rate, "latency_seconds": latency})
    else:
        row = (number(len(latencies)), number(rate), *map(duration, latency.values()))
        headings = ["Requests", "Per second", *latency]
        print_table(headings, [row], headings)
    if failures:
        fail(f"{failures:,} requests failed.")


def _measure(
    request: httpx.Request, seconds: float, concurrency: int, label: str
) -> tuple[list[float], int, float]:
    """The sorted latencies of the successes, the number of failures, and the time taken."""
    stop, started = threading.Event(), time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool, progress_bar() as bar:
        task = bar.add_task(label, total=seconds)
        callers = [pool.submit(_keep_calling, request, stop) for _ in range(concurrency)]
        try:
            while (elapsed := time.perf_counter() - started) < seconds:
                bar.update(task, completed=elapsed)
                time.sleep(min(_TICK_SECONDS, seconds - elapsed))
        finally:
            stop.set()
        calls = [call for caller in callers for call in caller.result()]
    latencies = sorted(call for call in calls if call is not None)
    return latencies, len(calls) - len(latencies), time.perf_counter() - started


def _keep_calling(request: httpx.Request, stop: threading.Event) -> list[float | None]:
    """With http.client, since httpx takes several times as long as a small model's run."""
    url, headers = request.url, dict(request.headers)
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    calls: list[float | None] = []
    with closing(kind(url.host, url.port)) as connection:
        while not (calls and stop.is_set()):
            started = time.perf_counter()
            try:
                connection.request("POST", url.raw_path.decode(), request.content, headers)
                response = connection.getresponse()
                response.read()
            except (OSError, http.client.HTTPException):
                return [*calls, None]
            calls.append(time.perf_counter() - started if response.status == 200 else None)
    return calls
