"""The Prometheus metrics at /metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120


class Metrics:
    """Each server has its own registry, so that several can run in one process."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        create_counter, create_gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        self.requests = create_counter("lcerank_requests", "Completed requests.", ["route", "status"])
        self.latency = Histogram(
            "lcerank_request_seconds", "Latency of status 200.", ["route"], buckets=_LATENCY_BUCKETS, registry=registry
        )
        self.requests_in_progress = create_gauge("lcerank_requests_in_progress", "Admitted, incomplete requests.")
        self.upload_bytes = create_gauge("lcerank_upload_bytes", "Buffered bytes of incomplete request bodies.")
        self.queued_tokens = create_gauge("lcerank_queued_tokens", "Tokens waiting for the model.")
        self.batches = create_counter("lcerank_batches", "Batches sent to the model.")
        self.pairs = create_counter("lcerank_pairs", "Pairs sent to the model.")
        self.tokens = create_counter("lcerank_tokens", "Tokens sent to the model.")
        self.dropped_pairs = create_counter("lcerank_dropped_pairs", "Queued pairs of cancelled requests.")
