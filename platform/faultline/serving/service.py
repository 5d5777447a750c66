"""One replica of the platform's server: the pipeline, with the registry's champions."""

import threading
from functools import cached_property

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from faultline.config import Config
from faultline.notifications import Notifier
from faultline.reporting.queries import ResultQueries
from faultline.serving.drift_alerts import run_drift_alert_loop
from faultline.serving.model_cache import LoadedModel, ModelCache
from faultline.serving.pipeline import InspectionPipeline
from faultline.serving.shared_metrics import SharedMetrics
from faultline.storage.home import Home
from faultline.workflows.context import Context


class InspectionService(InspectionPipeline):
    def __init__(self, config: Config, home: Home, token_sha256: str | None) -> None:
        self.context = Context(config, home)
        self.model_cache = ModelCache(self.context)
        super().__init__(self.model_cache, home.online, config, token_sha256)
        self._shared_metrics = SharedMetrics(
            self.metrics, f"{home.online}/_metrics", lambda: self.queries.detect_drift()
        )
        self._stopped = threading.Event()
        if config.notify.webhook:
            arguments = Notifier(config.notify.webhook, home.alerts), home.online, self._stopped
            threading.Thread(target=run_drift_alert_loop, args=arguments, daemon=True).start()

    @cached_property
    def queries(self) -> ResultQueries:
        cameras = self.context.config.parts.cameras
        return ResultQueries(self.context.home, self.settings.window_days, cameras)

    async def get_champion(self, category: str) -> LoadedModel:
        return await self.model_cache.get_champion(category)

    def get_readiness_error(self) -> str | None:
        if not (self.model_cache.registry_up or self.model_cache.get_statuses()):
            return "The registry cannot be read, and no champion is known."
        return super().get_readiness_error()

    def list_problems(self) -> list[str]:
        problems = super().list_problems()
        if not self.model_cache.registry_up:
            problems.append("The registry cannot be read, so champions stay as they are.")
        return problems

    async def collect_metrics(self) -> list[Metric]:
        shared_families = await self._shared_metrics.collect_families()
        registry_up = GaugeMetricFamily(
            "faultline_registry_up", "1 while MLflow answers.", self.model_cache.registry_up
        )
        return [*await super().collect_metrics(), *shared_families, registry_up]

    def close(self) -> None:
        self._stopped.set()
        super().close()
        self._shared_metrics.close()
