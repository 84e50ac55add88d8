"""vLLM's worker for `--worker-cls`, whose random weights route like trained ones."""

from typing import Any

from vllm.v1.worker import gpu_worker

from benchmarks.table.peer_setup import spread_routing


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        config = self.model_config
        spread_routing(self.get_model(), config.get_hidden_size(), config.is_hybrid)
