"""One process's Prometheus metrics, and their text exposition."""

import uuid
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from faultline.serving.schemas import ModelStatus


class Metrics:
    def __init__(self) -> None:
        self.replica_id = uuid.uuid4().hex[:8]
        self.registry = registry = CollectorRegistry()
        self._inspections = Counter(
            "faultline_inspections",
            "Images inspected.",
            ["replica", "category", "verdict"],
            registry=registry,
        )
        self._error_responses = Counter(
            "faultline_refusals", "Requests refused.", ["replica", "status"], registry=registry
        )
        self._seconds = Histogram(
            "faultline_inspection_seconds", "From bytes to verdict.", ["replica"], registry=registry
        )

    def record_inspection(self, category: str, verdict: str, seconds: float) -> None:
        self._inspections.labels(self.replica_id, category, verdict).inc()
        self._seconds.labels(self.replica_id).observe(seconds)

    def record_error_response(self, status: int) -> None:
        self._error_responses.labels(self.replica_id, str(status)).inc()


def build_model_gauges(statuses: Mapping[str, ModelStatus]) -> list[Metric]:
    versions = GaugeMetricFamily(
        "faultline_champion_version", "The version in service.", labels=["category"]
    )
    failures = GaugeMetricFamily(
        "faultline_model_load_failed", "1 while the champion cannot be loaded.", labels=["category"]
    )
    for category, status in statuses.items():
        if status.version is not None:
            versions.add_metric([category], status.version)
        failures.add_metric([category], status.error is not None)
    return [versions, failures]


def render_exposition(families: Iterable[Metric]) -> bytes:
    """Merges families of the same name, which different replicas report."""
    merged: dict[str, Metric] = {}
    for family in families:
        target = merged.setdefault(
            family.name, Metric(family.name, family.documentation, family.type)
        )
        target.samples += family.samples
    return generate_latest(_StaticCollector(list(merged.values())))


class _StaticCollector:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
