"""Prometheus metrics, read from the services' own counts when they are scraped."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from fastapi import Response
from fastapi.responses import PlainTextResponse
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from api.context import ServicesDep, new_router
from app.services.assembly import Services
from app.services.job_table import JobKind
from app.services.stats import LATENCY_BUCKETS_NS

router = new_router("operations")

_LABELS = ["session", "graph", "version"]
_BOUNDS = [*(str(bound / 1e9) for bound in LATENCY_BUCKETS_NS), "+Inf"]


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(services: ServicesDep) -> Response:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Metrics(services))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Metrics(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services

    def collect(self) -> Iterable[Metric]:
        return [*self._of_graphs(), *self._of_flows(), *self._of_workers()]

    def _of_graphs(self) -> list[Metric]:
        requests = CounterMetricFamily(
            "graphkiln_requests", "Runs answered.", labels=[*_LABELS, "outcome"]
        )
        batches = CounterMetricFamily("graphkiln_executions", "Batches run.", labels=_LABELS)
        queued = CounterMetricFamily(
            "graphkiln_queue_seconds", "Time in the queue.", labels=_LABELS
        )
        latency = HistogramMetricFamily("graphkiln_request_seconds", "Run latency.", labels=_LABELS)
        waiting = GaugeMetricFamily(
            "graphkiln_waiting_requests", "Unanswered runs.", labels=_LABELS
        )
        loaded = GaugeMetricFamily("graphkiln_loaded", "1 if loaded.", labels=_LABELS)
        for graph in self._services.catalog.graphs():
            for version in graph.versions.values():
                labels = [graph.session, graph.name, str(version.number)]
                stats = self._services.runs.stats(version)
                loaded.add_metric(labels, self._services.deployments.is_loaded(version))
                waiting.add_metric(labels, stats.waiting)
                requests.add_metric([*labels, "success"], stats.successes)
                requests.add_metric([*labels, "failure"], stats.failures)
                if stats.successes:
                    batches.add_metric(labels, stats.executions)
                    queued.add_metric(labels, stats.queue_ns / 1e9)
                    buckets = list(zip(_BOUNDS, accumulate(stats.latencies), strict=True))
                    latency.add_metric(labels, buckets, stats.success_ns / 1e9)
        return [requests, batches, queued, latency, waiting, loaded]

    def _of_flows(self) -> list[Metric]:
        labels, flows = ["session", "flow", "stage"], self._services.flows
        runs = CounterMetricFamily("graphkiln_stage_runs", "Runs.", labels=[*labels, "outcome"])
        busy = CounterMetricFamily("graphkiln_stage_busy_seconds", "Time running.", labels=labels)
        queued = GaugeMetricFamily("graphkiln_stage_queued", "Waiting messages.", labels=labels)
        dropped = CounterMetricFamily("graphkiln_stage_dropped", "Overwritten.", labels=labels)
        for flow in self._services.catalog.flows():
            names = flow.latest.session, flow.latest.name
            if loaded := flows.deployments.live(*names).loaded:
                for stage, stats in loaded.resources.stats.items():
                    runs.add_metric([*names, stage, "success"], stats.runs)
                    runs.add_metric([*names, stage, "failure"], stats.failures)
                    busy.add_metric([*names, stage], stats.busy_ns / 1e9)
                for station in loaded.engine.stations():
                    queued.add_metric([*names, station.stage.name], station.length)
                    dropped.add_metric([*names, station.stage.name], station.dropped)
        return [runs, busy, queued, dropped]

    def _of_workers(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("graphkiln_unfinished_jobs", "Queued or running.", labels=["kind"])
        for kind in JobKind:
            jobs.add_metric([kind], len(self._services.jobs.active(kind)))
        yield jobs
        labels = ["device"]
        resident = GaugeMetricFamily(
            "graphkiln_executor_resident_bytes", "Memory in use.", labels=labels
        )
        restarts = CounterMetricFamily(
            "graphkiln_executor_restarts", "Executors replaced.", labels=labels
        )
        runs = CounterMetricFamily("graphkiln_executor_runs", "Runs answered.", labels=labels)
        up = GaugeMetricFamily("graphkiln_device_up", "1 if it is healthy.", labels=labels)
        for name, executor in self._services.devices.executors().items():
            resident.add_metric([name], executor.resident_bytes)
            restarts.add_metric([name], executor.restarts)
            runs.add_metric([name], executor.runs)
        for name, device in self._services.catalog.cluster.devices.items():
            up.add_metric([name], device.healthy)
        traffic = CounterMetricFamily(
            "graphkiln_node_bytes", "Of messages through Ray.", labels=["node", "direction"]
        )
        for number, node in self._services.catalog.cluster.nodes.items():
            traffic.add_metric([str(number), "sent"], node.traffic.sent)
            traffic.add_metric([str(number), "received"], node.traffic.received)
        yield from (resident, restarts, runs, up, traffic)
