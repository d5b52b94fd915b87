"""The plug-in's part in configuring an engine: what it refuses, and what it tells the ranks."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import vllm
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from dsparkd import ConfigError
from dsparkd._target_shape import TargetShape
from dsparkd.plugin import metrics
from dsparkd.plugin.options import Options
from dsparkd.plugin.start import KnownSpec, SavedSpec, find_spec
from dsparkd.vllm.compatibility import check_vllm
from dsparkd.vllm.taps import TapLayout

# Keys of the speculative config that vLLM would take, and that would do nothing here.
DRAFT_MODEL_KEYS = (
    *("model", "revision", "code_revision", "quantization", "max_model_len", "draft_load_config"),
    *("attention_backend", "moe_backend", "kv_cache_dtype"),
    *("draft_tensor_parallel_size", "draft_decode_context_parallel_size"),
)


class RankOptions(dict[str, Any]):
    """The `speculator_options` as they travel to every rank, together with the drafter's spec."""

    known: KnownSpec
    metrics_folder: str
    # The `scheduler_cls` that the user gave, if any.
    scheduler_base: Any = None
    # Whether `num_speculative_tokens_per_batch_size` is ours, and only there for its graphs.
    added_graph_widths = False

    def compile_factors(self) -> dict[str, object]:
        """None, so that another endpoint, deadline or drafter finds the target in vLLM's compile cache."""
        return {}


class DsparkdConfig(SpeculatorConfig):
    """Runs once, where the engine is configured."""

    speculator_class = "dsparkd.vllm.hook.DsparkdSpeculator"
    supported_options = frozenset({"speculator_options"})
    uses_target_hidden_states = True
    adaptive_verification_uses_draft_logits = False

    @property
    def uses_aux_hidden_states(self) -> bool:
        return bool(self._layer_ids())

    @classmethod
    def configure(cls, config: Any) -> None:
        super().configure(config)
        try:
            _configure(config)
        except (ConfigError, ValueError) as error:
            raise ValueError(f"dsparkd: {error}") from None  # vLLM reports this type as a mistake in the config.

    def hash_factors(self) -> list[Any]:
        return [self._layer_ids()]

    def _layer_ids(self) -> tuple[int, ...]:
        return tuple(self.spec_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids)


def _configure(config: Any) -> None:
    options, model = Options.parse(config.speculator_options), config.target_model_config
    check_vllm(allow_older=options.allow_untested_vllm)
    _refuse_unsupported_features(config)
    # After the check, which explains an import of theirs that fails.
    from dsparkd.vllm import scheduler, worker

    saved = SavedSpec(Path(vllm.envs.VLLM_CACHE_ROOT, "dsparkd"), model.model, options.endpoint)
    known = find_spec(options, saved)
    geometry, text = known.spec.geometry, model.hf_text_config
    TargetShape(text.hidden_size, text.num_hidden_layers, model.get_vocab_size()).check(geometry)
    if known.is_from_worker:
        saved.write(known.spec)
    if config.num_speculative_tokens is None:
        config.num_speculative_tokens = geometry.num_spec
    if config.num_speculative_tokens > geometry.num_spec:
        raise ConfigError(f"the worker makes {geometry.num_spec} drafts a round; lower num_speculative_tokens")
    if (options.drafts or 0) > config.num_speculative_tokens:
        raise ConfigError(f"drafts is {options.drafts}; give at most {config.num_speculative_tokens}")

    draft = config.draft_model_config = copy.copy(model)
    draft.hf_config = copy.deepcopy(model.hf_config)
    draft.hf_config.eagle_aux_hidden_state_layer_ids = TapLayout(geometry, model).layer_ids
    config.speculator_options = RankOptions(config.speculator_options)
    config.speculator_options.known = known
    config.speculator_options.metrics_folder = metrics.serve_from_here()
    parallel = config.target_parallel_config
    parallel.worker_cls = worker.class_name_over(parallel.worker_cls)
    scheduler.install(model)


def _refuse_unsupported_features(config: Any) -> None:
    """Those that vLLM does not refuse itself. A setting that a later vLLM has dropped counts as off."""
    parallel, model = config.target_parallel_config, config.target_model_config

    def is_split(kind: str) -> bool:
        return getattr(parallel, f"{kind}_parallel_size", 1) > 1

    # It looks at the drafts after the one that it rejects, whose draws the next round would repeat.
    verifies_blocks = getattr(config, "rejection_sample_method", None) == "block"
    for is_on, feature, remedy in (
        (is_split("pipeline"), "pipeline parallelism", "use tensor parallelism"),
        (is_split("prefill_context"), "prefill context parallelism", "use tensor parallelism"),
        (is_split("data"), "data parallelism", "run the engines apart, sharing a worker through max_engines"),
        (getattr(parallel, "use_ubatching", False), "microbatching", "turn enable_dbo and ubatch_size off"),
        (getattr(model, "runner_type", None) == "pooling", "a pooling model", "leave out the speculative config"),
        (getattr(model, "is_diffusion", False), "a diffusion model", "leave out the speculative config"),
        (
            # Each rank has a scheduler of its own there, and only the first would hear the advice.
            parallel.distributed_executor_backend == "external_launcher" and is_split("tensor"),
            "the external launcher with tensor parallelism",
            "set distributed_executor_backend to mp",
        ),
        (
            verifies_blocks and config.draft_sample_method == "probabilistic",
            "block verification of sampled drafts",
            "set rejection_sample_method to standard",
        ),
    ):
        if is_on:
            raise ConfigError(f"{feature} is not supported; {remedy}")
    if given := [key for key in DRAFT_MODEL_KEYS if getattr(config, key, None) is not None]:
        raise ConfigError(f"the drafter is set up on the worker; take {', '.join(given)} out of the speculative config")
