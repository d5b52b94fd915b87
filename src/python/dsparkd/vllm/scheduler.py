"""vLLM's scheduler, extended to follow the engine core. Each step's output brings the core's advice."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig, register_model_config
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from dsparkd.plugin.options import Options
from dsparkd.vllm.recompute import LostBlocks, Recomputer

FACTORY = f"{__name__}.make_scheduler"


class Advice(NamedTuple):
    # How many groups of requests take turns; 0 while only seeded requests get drafts.
    groups: int
    lost: LostBlocks | None


class AdvisedOutput(ModelRunnerOutput):  # type: ignore[misc]
    """A step's output, which is all that travels from vLLM's worker to its scheduler."""

    def __init__(self, output: Any, advice: Advice) -> None:
        super().__init__(**{field.name: getattr(output, field.name) for field in dataclasses.fields(output)})
        self.advice = advice


def is_seeded(sampling_params: Any) -> bool:
    """Whether the user expects a text that depends on which drafts are verified to be the same each time."""
    return sampling_params is not None and sampling_params.seed is not None and sampling_params.temperature > 0


class FollowsAdvice:
    """Stands before vLLM's scheduler class, or a user's own that is derived from it."""

    def __init__(self: Any, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._groups = 1
        self._recomputer = Recomputer(self.kv_cache_manager)
        # The step whose tokens must come out before the next is planned.
        self._awaited_step = None
        if self.vllm_config.speculative_config.speculator_options.added_graph_widths:
            self.dynamic_sd_lookup = None

    def add_request(self: Any, request: Any) -> None:
        self._awaited_step = None
        if self._groups > 0 and not self.has_request(request.request_id):
            self._recomputer.uncache_lost_blocks(request)
        super().add_request(request)  # type: ignore[misc]

    def should_schedule(self: Any) -> bool:
        return self._awaited_step is None and super().should_schedule()  # type: ignore[misc]

    def update_from_output(self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        if scheduler_output is self._awaited_step:
            self._awaited_step = None
        if isinstance(model_runner_output, AdvisedOutput):
            advice = model_runner_output.advice
            self._groups = advice.groups
            self._recomputer.note_step(scheduler_output.total_num_scheduled_tokens, advice.lost)
        return super().update_from_output(scheduler_output, model_runner_output)  # type: ignore[misc]

    def _update_after_schedule(self: Any, scheduler_output: Any) -> None:
        super()._update_after_schedule(scheduler_output)  # type: ignore[misc]
        if not isinstance(self, AsyncScheduler):
            return
        scheduled = map(self.requests.__getitem__, scheduler_output.num_scheduled_tokens)
        decoding = [request for request in scheduled if not request.is_prefill_chunk]
        if self._groups == 0:
            # Room for drafts would be taken from the prompts.
            for request in decoding:
                if not is_seeded(request.sampling_params):
                    request.spec_token_ids = []
        elif self._groups == 2 and len(self.running) > 1:
            # Each skips a step. If this group is the larger, some skip two and so join the other.
            staying = (len(self.running) + 1) // 2
            for rank, request in enumerate(decoding):
                request.next_decode_eligible_step = self.current_step + (2 if rank < staying else 3)
        elif decoding and self.parallel_config.distributed_executor_backend == "uni":
            # The next step will wait for its drafts on this very thread, and would hold up this step's tokens.
            self._awaited_step = scheduler_output


def make_scheduler(*arguments: Any, vllm_config: Any, **named: Any) -> Any:
    """vLLM calls this in the place of a class. Only by then has it decided whether it schedules ahead."""
    base = vllm_config.speculative_config.speculator_options.scheduler_base
    base = _resolved(base) or (AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler)
    return type(base.__name__, (FollowsAdvice, base), {})(*arguments, vllm_config=vllm_config, **named)


def install(model_config: Any) -> None:
    """A speculator's config never sees the scheduler's. The hook of the target's architecture does."""
    architecture = model_config.architecture
    known_as = (
        architecture if architecture in MODELS_CONFIG_MAP else ModelRegistry._normalize_arch(architecture, model_config)
    )
    existing: Any = MODELS_CONFIG_MAP.get(known_as, VerifyAndUpdateConfig)
    if existing.__module__ == __name__:
        return

    class DsparkdHook(existing):  # type: ignore[misc]
        @classmethod
        def verify_and_update_config(cls, vllm_config: Any) -> None:
            super().verify_and_update_config(vllm_config)
            # The hook stays for later engines of this process, which may have another method.
            options = getattr(vllm_config.speculative_config, "speculator_options", None)
            if hasattr(options, "scheduler_base"):
                _take_over(vllm_config, options)

    register_model_config(architecture, DsparkdHook)


def _resolved(scheduler_cls: Any) -> Any:
    return resolve_obj_by_qualname(scheduler_cls) if isinstance(scheduler_cls, str) else scheduler_cls


def _take_over(vllm_config: Any, options: Any) -> None:
    config, speculative = vllm_config.scheduler_config, vllm_config.speculative_config
    if config.scheduler_cls == FACTORY:
        return
    base = _resolved(config.scheduler_cls)
    if base is not None and not (isinstance(base, type) and issubclass(base, Scheduler)):
        raise ValueError(
            f"dsparkd: scheduler_cls {config.scheduler_cls} is not supported; derive it from vLLM's Scheduler"
        )
    options.scheduler_base, config.scheduler_cls = config.scheduler_cls, FACTORY
    has_other_graphs = speculative.enable_adaptive_verification or speculative.uses_dynamic_speculative_decoding()
    if not (vllm_config.model_config.enforce_eager or has_other_graphs):
        options.added_graph_widths = True
        most = speculative.num_speculative_tokens
        widths = {0, Options.parse(options).drafts or most // 2, most}
        speculative.num_speculative_tokens_per_batch_size = _schedule_with(widths, config.max_num_seqs)


def _schedule_with(numbers: set[int], max_requests: int) -> list[tuple[int, int, int]]:
    """A schedule of drafts by batch size, which nobody follows. For each number in it, vLLM captures graphs up to the
    largest batch that has that number. Without it, a step with fewer drafts than all would lose its graph.
    """
    widths = sorted(numbers)[-max_requests:]
    ends = range(max_requests - len(widths) + 1, max_requests + 1)
    return [(end if index else 1, end, width) for index, (end, width) in enumerate(zip(ends, widths, strict=True))]
