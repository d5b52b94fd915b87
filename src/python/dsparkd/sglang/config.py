"""The plug-in's part in configuring an engine: its options, what it refuses, and the defaults that it sets."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from dsparkd import ConfigError
from dsparkd._target_shape import TargetShape
from dsparkd.plugin import log
from dsparkd.plugin.options import Options
from dsparkd.plugin.start import KnownSpec, SavedSpec, find_spec
from dsparkd.sglang.compatibility import check_sglang

# As SGLang has it for its own algorithms. It sets no memory aside for the logits of more requests' drafts.
DEFAULT_RUNNING_REQUESTS = 48
# Arguments that SGLang would take, and that would do nothing here.
DRAFT_MODEL_ARGUMENTS = ("speculative_draft_model_path", "speculative_token_map", "speculative_draft_window_size")
HIDDEN_STATE_ARGUMENTS = ("enable_return_hidden_states", "return_hidden_states_mode", "enable_return_aux_hidden_states")


def read_options() -> Options:
    try:
        given = json.loads(os.environ.get("DSPARKD_OPTIONS") or "{}")
    except ValueError as error:
        raise ConfigError(f"DSPARKD_OPTIONS is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ConfigError('DSPARKD_OPTIONS is not a JSON object; give one like {"deadline_ms": 20}')
    if not (endpoint := os.environ.get("DSPARKD_ENDPOINT") or given.get("endpoint")):
        raise ConfigError("there is no endpoint; set DSPARKD_ENDPOINT=HOST:PORT")
    return Options.parse({**given, "endpoint": endpoint}, "DSPARKD_OPTIONS")


def find_suitable_spec(options: Options, model: Any) -> KnownSpec:
    from sglang.srt.environ import envs

    saved = SavedSpec(Path(envs.SGLANG_CACHE_DIR.get(), "dsparkd").expanduser(), model.model_path, options.endpoint)
    known, text = find_spec(options, saved), model.hf_text_config
    TargetShape(text.hidden_size, text.num_hidden_layers, model.vocab_size).check(known.spec.geometry)
    if text.model_type == "gemma3_text" and any(0 <= tap < text.num_hidden_layers for tap in known.spec.geometry.taps):
        raise ConfigError("SGLang gives Gemma 3's inner layers without their residual; serve `lookup`, or use vLLM")
    if known.is_from_worker:
        saved.write(known.spec)
    return known


def configure(arguments: Any) -> None:
    """Runs where the engine is launched, before it loads any weights."""
    try:
        _configure(arguments)
    except (ConfigError, ValueError) as error:
        raise ValueError(f"dsparkd: {error}") from None


def _configure(arguments: Any) -> None:
    options = read_options()
    check_sglang(allow_older=options.allow_untested_sglang)
    # After the check, which explains an import of theirs that fails.
    from sglang.srt.arg_groups.model_override_base import model_config_of

    model = model_config_of(arguments._cfg)
    _refuse_unsupported_features(arguments, model, options)
    most = find_suitable_spec(options, model).spec.geometry.num_spec
    # SGLang's number counts the anchor.
    drafts = most if arguments.speculative_num_draft_tokens is None else arguments.speculative_num_draft_tokens - 1
    if not 1 <= drafts <= most:
        raise ConfigError(
            f"the worker makes {most} drafts a round; give --speculative-num-draft-tokens 2 to {most + 1}"
        )
    if (options.drafts or 0) > drafts:
        raise ConfigError(f"drafts is {options.drafts}; give at most {drafts}")
    arguments.speculative_num_draft_tokens = drafts + 1
    arguments.speculative_num_steps = arguments.speculative_eagle_topk = 1
    if arguments.max_running_requests is None:
        arguments.max_running_requests = DEFAULT_RUNNING_REQUESTS
        log.warning("dsparkd: at most %d requests run at once; see --max-running-requests", DEFAULT_RUNNING_REQUESTS)


def _refuse_unsupported_features(arguments: Any, model: Any, options: Options) -> None:
    """A setting that a later SGLang has dropped counts as off."""
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.environ import envs

    def value(name: str, off: Any = None) -> Any:
        return getattr(arguments, name, None) or off

    no_drafts = "leave out --speculative-algorithm"
    thresholds = value("speculative_accept_threshold_single", 1), value("speculative_accept_threshold_acc", 1)
    for is_on, feature, remedy in (
        (mambaish_config(model), "a target with Mamba or linear attention layers", no_drafts),
        (not model.is_generation, "an embedding model", no_drafts),
        (value("dllm_algorithm"), "a diffusion model", no_drafts),
        (value("disaggregation_mode", "null") != "null", "disaggregation", "leave out --disaggregation-mode"),
        (value("pp_size", 1) > 1, "pipeline parallelism", "use tensor parallelism"),
        (value("attn_cp_size", 1) > 1, "prefill context parallelism", "use tensor parallelism"),
        (value("attn_dp_size", 1) > 1, "data-parallel attention", "use tensor parallelism"),
        (value("dp_size", 1) > 1, "data parallelism", "run the engines apart, sharing a worker through max_engines"),
        (value("enable_two_batch_overlap"), "two-batch overlap", "leave out --enable-two-batch-overlap"),
        (value("enable_mixed_chunk"), "mixing prefills with decoding", "leave out --enable-mixed-chunk"),
        (value("enable_hisparse"), "HiSparse", "leave out --enable-hisparse"),
        (any(map(value, HIDDEN_STATE_ARGUMENTS)), "returning hidden states", "leave out that flag"),
        # It would freeze the plans of verifying steps, and SGLang turns it off only for its own algorithms.
        (envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH.get(), "SGLANG_ENABLE_METADATA_GLUE_GRAPH", "unset it"),
        (thresholds != (1, 1), "a threshold for accepting drafts", "leave out --speculative-accept-threshold-*"),
        (value("speculative_eagle_topk", 1) > 1, "a tree of drafts", "leave out --speculative-eagle-topk"),
        (value("speculative_adaptive"), "SGLang's adaptive speculation", "the plug-in chooses the number of drafts"),
        (value("speculative_num_steps", 1) > 1, "--speculative-num-steps", "give --speculative-num-draft-tokens"),
        (options.groups == 2, "drafting in two groups", "leave out the option groups"),
    ):
        if is_on:
            raise ConfigError(f"{feature} is not supported; {remedy}")
    if given := [f"--{name.replace('_', '-')}" for name in DRAFT_MODEL_ARGUMENTS if value(name)]:
        raise ConfigError(f"the drafter is set up on the worker; leave out {', '.join(given)}")
