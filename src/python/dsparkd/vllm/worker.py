"""vLLM's worker class, extended so that the speculator has a say in each step and answers the scheduler.

It extends whichever class the engine would have had, a user's own too. vLLM finds a worker class by its name alone, so
the name spells out that base.
"""

from __future__ import annotations

import functools
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.outputs import ModelRunnerOutput

from dsparkd import ConfigError
from dsparkd.vllm.scheduler import AdvisedOutput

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
            return super().execute_model(self.model_runner.speculator.begin_step(scheduler_output))

        def sample_tokens(self, grammar_output: Any) -> Any:
            output, advice = super().sample_tokens(grammar_output), self.model_runner.speculator.advice()
            if advice and isinstance(output, ModelRunnerOutput):
                return AdvisedOutput(output, advice)
            if advice and hasattr(output, "model_runner_output"):  # It is still being copied from the device.
                output.model_runner_output = AdvisedOutput(output.model_runner_output, advice)
            return output

        def take_draft_token_ids(self) -> Any:
            return self.model_runner.speculator.draft_token_ids()

    return DraftingWorker
