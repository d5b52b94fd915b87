"""From a checkpoint and the operator's flags to a drafter."""

from __future__ import annotations

from dataclasses import replace

import torch

from dsparkd import ConfigError, Drafter, Spec
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.runner import CudaRunner, Runner

# Not float16: the residual streams of real targets overflow it.
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def read_spec(
    source: str,
    *,
    target: str | None = None,
    window: int | None = None,
    num_spec: int | None = None,
    max_slots: int | None = None,
    max_rows: int | None = None,
    identity: bytes | None = None,
) -> Spec:
    """The spec of a worker that serves `source` with the same options. With `identity`, only the config is read."""
    return _spec(Checkpoint(source, target), window, num_spec, max_slots, max_rows, identity)


def load(
    source: str,
    *,
    target: str | None = None,
    device: str = "cpu",
    dtype: str | None = None,
    window: int | None = None,
    num_spec: int | None = None,
    max_slots: int | None = None,
    max_rows: int | None = None,
    identity: bytes | None = None,
) -> Drafter:
    """The drafter in a folder or a Hugging Face repository. Raises `ConfigError` rather than load one wrongly.

    `target` is the same for the model whose embedding and output tables the drafter borrows, if it does.
    """
    runner = runner_for(device)
    dtype = dtype or ("bfloat16" if isinstance(runner, CudaRunner) else "float32")
    if dtype not in DTYPES:
        raise ConfigError(f"dtype {dtype} is not supported; use {' or '.join(DTYPES)}")
    checkpoint = Checkpoint(source, target)
    spec = _spec(checkpoint, window, num_spec, max_slots, max_rows, identity)
    drafter = TorchDrafter(checkpoint.load(runner.device, DTYPES[dtype]), spec, runner)
    drafter.accepts_smaller_window = window is None
    return drafter


def runner_for(name: str) -> Runner:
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
    sizes = {"window": window, "num_spec": num_spec, "max_slots": max_slots, "max_rows": max_rows}
    spec = checkpoint.spec({name: value for name, value in sizes.items() if value is not None})
    return replace(spec, identity=checkpoint.identity() if identity is None else identity)
