"""vLLM's worker class, extended to show the speculator what the scheduler has decided.

It extends whichever class the engine would have had, a user's own too. vLLM finds a worker class by its name alone, so
the name spells out that base.
"""

from __future__ import annotations

import functools
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from dsparkd import ConfigError

PREFIX = "over/"


def class_name_over(base: str) -> str:
    """`base` is the engine's `worker_cls`."""
    if base.startswith(__name__):
        return base
    if base == "auto" and current_platform.is_cpu():
        base = "vllm.v1.worker.cpu_worker.CPUWorker"
    elif base == "auto" and current_platform.is_cuda_alike():
        base = "vllm.v1.worker.gpu_worker.Worker"
    elif base == "auto":
        raise ConfigError(f"the worker class of {current_platform.device_name} is not known; name it in worker_cls")
    return f"{__name__}.{PREFIX}{base.replace('.', '/')}"


@functools.cache
def __getattr__(name: str) -> type:
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    base: Any = resolve_obj_by_qualname(name.removeprefix(PREFIX).replace("/", "."))

    class DraftingWorker(base):  # type: ignore[misc]
        def compile_or_warm_up_model(self) -> Any:
            self.model_runner.speculator.start(self.model_runner)
            return super().compile_or_warm_up_model()

        def execute_model(self, scheduler_output: Any) -> Any:
            self.model_runner.speculator.begin_step(scheduler_output)
            return super().execute_model(scheduler_output)

    return DraftingWorker
