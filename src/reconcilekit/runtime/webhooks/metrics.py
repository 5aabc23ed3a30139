"""The webhook server's metrics, with controller-runtime's names and buckets."""

import collections
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from reconcilekit.runtime.observers.metrics import Counter, Histogram
from reconcilekit.runtime.webhooks.review import Result

_PREFIX = "controller_runtime_webhook"
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class WebhookMetrics:
    """A collector. The label `webhook` is the path."""

    def __init__(self) -> None:
        self.requests = Counter(
            f"{_PREFIX}_requests", "Reviews, by HTTP status.", ("webhook", "code")
        )
        self.latency = Histogram(
            f"{_PREFIX}_latency_seconds", "How long reviews took.", ("webhook",), _BUCKETS
        )
        self.verdicts = Counter(
            "reconcilekit_webhook_reviews", "Admission reviews, by result.", ("webhook", "result")
        )
        self.in_flight: collections.Counter[str] = collections.Counter()
        self._panics = 0

    def add_path(self, path: str) -> None:
        self.in_flight[path] = 0
        self.latency.labels(path)
        for code in ("200", "500"):
            self.requests.labels(path, code)

    def add_admission_path(self, path: str) -> None:
        for result in get_args(Result):
            self.verdicts.labels(path, result)

    def reviewed(self, path: str, result: Result) -> None:
        self.verdicts.labels(path, result).value += 1
        self._panics += result == "error"

    def collect(self) -> Iterator[Metric]:
        yield from self.requests.collect()
        yield from self.latency.collect()
        yield from self.verdicts.collect()
        in_flight = GaugeMetricFamily(
            f"{_PREFIX}_requests_in_flight", "Reviews that are being answered.", labels=["webhook"]
        )
        for path, count in list(self.in_flight.items()):
            in_flight.add_metric([path], count)
        yield in_flight
        yield CounterMetricFamily(f"{_PREFIX}_panics", "Handlers that raised.", self._panics)
