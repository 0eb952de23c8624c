"""What /metrics tells Prometheus."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import prometheus_client
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

_SUMMED = ("process_cpu_seconds", "process_resident_memory_bytes", "process_virtual_memory_bytes")


class Metrics:
    def __init__(self, open_requests: Callable[[], int], children: Callable[[], Iterable[int]]) -> None:
        """`children` gives the ids of the models' processes."""
        self._registry = registry = prometheus_client.CollectorRegistry()
        registry.register(_Processes(children))
        requests = prometheus_client.Counter(
            "veles_lite_requests", "Requests that were answered.", ["model", "status"], registry=registry
        )
        seconds = prometheus_client.Histogram(
            "veles_lite_request_seconds", "From the arrival of a POST to its answer.", ["model"], registry=registry,
            buckets=[0.001, 0.0025, *prometheus_client.Histogram.DEFAULT_BUCKETS],
        )  # fmt: skip
        rows = prometheus_client.Histogram(
            "veles_lite_batch_rows", "The samples in a batch.", ["model"], registry=registry,
            buckets=[2**power for power in range(11)],
        )  # fmt: skip
        waiting = prometheus_client.Gauge("veles_lite_open_requests", "POSTs not yet answered.", registry=registry)
        waiting.set_function(open_requests)
        self.requests, self.seconds, self.rows = cache(requests.labels), cache(seconds.labels), cache(rows.labels)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)


class _Processes(Collector):
    """The server's own figures, with the memory and the CPU time of the models' processes added."""

    def __init__(self, children: Callable[[], Iterable[int]]) -> None:
        self._children = children

    def collect(self) -> Iterator[Metric]:
        others = [metric for child in self._children() for metric in _figures_of(child)]
        for metric in _figures_of(os.getpid()):
            if metric.name in _SUMMED:
                total = sum(own.samples[0].value for own in (metric, *others) if own.name == metric.name)
                metric.samples = [metric.samples[0]._replace(value=total)]
            yield metric


def _figures_of(process: int) -> Iterable[Metric]:
    return prometheus_client.ProcessCollector(pid=lambda: process, registry=None).collect()
