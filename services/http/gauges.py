"""The gauges by which Kubernetes' inference gateways pick a pod, under the names that they read."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from ...common.pipeline.model import Model


class GatewayGauges(Collector):
    def __init__(self, model: "Model") -> None:
        self._model = model

    def collect(self) -> Iterator[GaugeMetricFamily]:
        model = self._model
        usage, num_open = model.engine.usage(), model.num_requests
        # The engine's count is a moment old, and knows nothing of the requests still on their way.
        num_running = min(usage.num_running if usage else model.totals.num_running, num_open)
        yield self._gauge("num_requests_running", "Sequences in the batch.", num_running)
        yield self._gauge("num_requests_waiting", "Other open sequences.", num_open - num_running)
        if usage:
            yield self._gauge(
                "kv_cache_usage_perc", "The KV cache in use, to 1.", usage.cache_share
            )
            sizes = {"block_size": usage.block_size, "num_gpu_blocks": usage.num_blocks}
            yield self._gauge("cache_config_info", "The KV cache's size, in labels.", 1, **sizes)
        if names := [adapter.name for adapter in model.config.adapters]:
            yield self._gauge(
                "lora_requests_info",
                "The adapters, all of which stay loaded. The value is the time.",
                time.time(),
                max_lora=len(names),
                running_lora_adapters=",".join(names),
                waiting_lora_adapters="",
            )

    def _gauge(self, name: str, help: str, value: float, **labels: object) -> GaugeMetricFamily:
        labels["model_name"] = self._model.config.name
        gauge = GaugeMetricFamily(f"vllm:{name}", help, labels=list(labels))
        gauge.add_metric([str(each) for each in labels.values()], value)
        return gauge
