"""From a checkpoint and the operator's flags to a drafter."""

from __future__ import annotations

from typing import Any

import torch

from dsparkd import ConfigError, Drafter, Geometry, Spec, _core
from dsparkd.spec import fields_json
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.runner import CudaRunner, Runner

MAX_MODEL_LEN = 1 << 20
MIN_SAMPLED_VOCABULARY = 32
# Not float16: the residual streams of real targets overflow it.
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def read_spec(
    source: str,
    *,
    window: int | None = None,
    num_spec: int | None = None,
    max_slots: int | None = None,
    max_rows: int | None = None,
    identity: bytes | None = None,
) -> Spec:
    """The spec of a worker that serves `source` with the same options. With `identity`, only the config is read."""
    return _spec(Checkpoint(source), window, num_spec, max_slots, max_rows, identity)


def load(
    source: str,
    *,
    device: str = "cpu",
    dtype: str | None = None,
    window: int | None = None,
    num_spec: int | None = None,
    max_slots: int | None = None,
    max_rows: int | None = None,
    identity: bytes | None = None,
) -> Drafter:
    """The drafter in a folder or a Hugging Face repository. Raises `ConfigError` rather than load one wrongly."""
    runner = _runner(device)
    dtype = dtype or ("bfloat16" if isinstance(runner, CudaRunner) else "float32")
    if dtype not in DTYPES:
        raise ConfigError(f"dtype {dtype} is not supported; use {' or '.join(DTYPES)}")
    checkpoint = Checkpoint(source)
    spec = _spec(checkpoint, window, num_spec, max_slots, max_rows, identity)
    drafter = TorchDrafter(checkpoint.load(runner.device, DTYPES[dtype]), spec, runner)
    drafter.accepts_smaller_window = window is None
    return drafter


def _runner(name: str) -> Runner:
    if name == "cpu":
        return Runner(torch.device("cpu"))
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpu = "cuda:0" if name == "cuda" else name
    if gpu not in gpus:
        raise ConfigError(f"device {name} is not available; PyTorch can use {', '.join(['cpu', *gpus])}")
    return CudaRunner(torch.device(gpu))


def _spec(
    checkpoint: Checkpoint,
    window: int | None,
    num_spec: int | None,
    max_slots: int | None,
    max_rows: int | None,
    identity: bytes | None,
) -> Spec:
    config = checkpoint.config
    num_spec = config.block_size if num_spec is None else num_spec
    if num_spec > config.block_size:
        raise ConfigError(f"num_spec {num_spec} is above the checkpoint's block_size; use {config.block_size} or less")
    model: dict[str, Any] = {
        "hidden": config.hidden_size,
        "taps": config.target_layer_ids,
        "num_spec": num_spec,
        "vocab_size": config.vocab_size,
        "noise_token": config.mask_token_id,
    }
    sizes = {"window": window, "max_slots": max_slots, "max_rows": max_rows}
    given = {name: value for name, value in sizes.items() if value is not None}
    window, max_slots, max_rows = _core.checkpoint_sizes(fields_json(model), fields_json(given))
    return Spec(
        geometry=Geometry(**model, window=window, max_slots=max_slots, max_rows=max_rows),
        identity=checkpoint.identity() if identity is None else identity,
        markov_identity=bytes(32),
        max_model_len=MAX_MODEL_LEN,
        offers_greedy=True,
        offers_margins=True,
        offers_sampling=config.vocab_size >= MIN_SAMPLED_VOCABULARY,
    )
