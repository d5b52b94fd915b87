"""From a checkpoint and the operator's flags to a drafter."""

from __future__ import annotations

import torch

from dsparkd import ConfigError, Drafter, Geometry, Spec
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.runner import CudaRunner, Runner

DEFAULT_WINDOW = 128
DEFAULT_SLOTS = 4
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
    return TorchDrafter(checkpoint.load(runner.device, DTYPES[dtype]), spec, runner)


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
    window = _count("window", window, DEFAULT_WINDOW)
    num_spec = _count("num_spec", num_spec, config.block_size)
    max_slots = _count("max_slots", max_slots, DEFAULT_SLOTS)
    if num_spec > config.block_size:
        raise ConfigError(f"num_spec {num_spec} is above the checkpoint's block_size; use {config.block_size} or less")
    geometry = Geometry(
        hidden=config.hidden_size,
        taps=config.target_layer_ids,
        window=window,
        num_spec=num_spec,
        vocab_size=config.vocab_size,
        noise_token=config.mask_token_id,
        max_slots=max_slots,
        max_rows=_count("max_rows", max_rows, max_slots * window),
    )
    return Spec(
        geometry=geometry,
        identity=checkpoint.identity() if identity is None else identity,
        markov_identity=bytes(32),
        max_model_len=MAX_MODEL_LEN,
        offers_greedy=True,
        offers_margins=True,
        offers_sampling=config.vocab_size >= MIN_SAMPLED_VOCABULARY,
    )


def _count(name: str, value: int | None, default: int) -> int:
    if value is not None and value < 1:
        raise ConfigError(f"{name} must be at least 1, not {value}")
    return default if value is None else value
