"""A role's Prometheus endpoint."""

from collections.abc import Mapping

import prometheus_client

from replayline.pipeline.run.config import Config
from replayline.tables import ReplayError

_HELP = {
    "env_steps": "Environment steps taken",
    "learner_steps": "Updates made",
    "episode_return": "Mean return of the latest episodes",
    "env_steps_per_second": "Environment steps a second",
    "learner_steps_per_second": "Updates a second",
    "policy_lag": "Updates made since the policy of the latest batch's steps",
    "sample_age_seconds": "Mean time since the latest batch's items were inserted",
    "actors": "Actors heard from lately",
    "policy_version": "Updates that the actor's weights had seen",
    "table_size": "Items in the table",
    "table_inserted": "Items inserted so far",
    "table_sampled": "Items sampled so far",
    "table_blocks_writers": "1 while the limiter holds up writers",
    "table_blocks_readers": "1 while the limiter holds up readers",
}


class Metrics:
    """Serves gauges on `metrics_port`, if that is set; on loopback unless `public` is."""

    def __init__(self, config: Config) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        self._gauges: dict[str, prometheus_client.Gauge] = {}
        if config.metrics_port:
            prometheus_client.ProcessCollector(registry=self._registry)
            host = "0.0.0.0" if config.public else "127.0.0.1"
            try:
                prometheus_client.start_http_server(config.metrics_port, host, self._registry)
            except OSError as error:
                raise ReplayError(f"metrics_port {config.metrics_port}: {error}") from None

    def set(self, values: Mapping[str, float]) -> None:
        """Values that are not among the documented gauges are left out."""
        for name in values.keys() & _HELP.keys():
            if name not in self._gauges:
                self._gauges[name] = prometheus_client.Gauge(
                    f"replayline_{name}", _HELP[name], registry=self._registry
                )
            self._gauges[name].set(values[name])
