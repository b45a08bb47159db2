"""What `/metrics` reports."""

import os
from typing import Any

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # Where Prometheus's client lets several workers keep their counts.


class Gauges:
    """The server's counts, in a registry of their own so that one process can hold several apps."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "topk", "registry": self.registry}
        if SHARED_FOLDER_VARIABLE in os.environ:  # Whichever worker is asked reports the sums over all.
            MultiProcessCollector(self.registry)
            shared["registry"] = None
        else:
            prometheus.ProcessCollector(registry=self.registry)
        self.requests = prometheus.Counter("requests", "Predict requests, by HTTP status.", ["status"], **shared)
        self.pending = prometheus.Gauge(
            "pending_requests", "Requests being read, queued or answered.", multiprocess_mode="livesum", **shared
        )
        self.seconds = prometheus.Histogram("request_seconds", "Time to answer.", buckets=LATENCY_BUCKETS, **shared)
        self.batch_rows = prometheus.Histogram(
            "batch_rows", "Rows encoded together.", buckets=[2**power for power in range(9)], **shared
        )
