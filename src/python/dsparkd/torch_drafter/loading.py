"""From a checkpoint and the operator's flags to a drafter."""

from __future__ import annotations

from collections.abc import Sequence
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
    taps: Sequence[int] | None = None,
    window: int | None = None,
    num_spec: int | None = None,
    max_slots: int | None = None,
    max_rows: int | None = None,
    identity: bytes | None = None,
) -> Spec:
    """The spec for a client of a worker that serves `source`, by default with 4 slots.

    With `identity`, only the config is read.
    """
    checkpoint = Checkpoint(source, target, taps)
    spec = checkpoint.spec(_given(taps=taps, window=window, num_spec=num_spec, max_slots=max_slots, max_rows=max_rows))
    return replace(spec, identity=checkpoint.identity() if identity is None else identity)


def load(
    source: str,
    *,
    target: str | None = None,
    taps: Sequence[int] | None = None,
    device: str = "cpu",
    dtype: str | None = None,
    window: int | None = None,
    num_spec: int | None = None,
    max_slots: int | None = None,
    max_rows: int | None = None,
    identity: bytes | None = None,
) -> Drafter:
    """The drafter in a folder or a Hugging Face repository. Raises `ConfigError` rather than load one wrongly.

    `target` is the same for the model whose embedding and output tables the drafter borrows, if it does. `taps`
    take the place of those in the config of EAGLE-3 or DeepSeek-V4.
    """
    runner = runner_for(device)
    dtype = dtype or ("bfloat16" if isinstance(runner, CudaRunner) else "float32")
    if dtype not in DTYPES:
        raise ConfigError(f"dtype {dtype} is not supported; use {' or '.join(DTYPES)}")
    checkpoint = Checkpoint(source, target, taps)
    given = _given(taps=taps, window=window, num_spec=num_spec, max_slots=max_slots, max_rows=max_rows)
    checkpoint.spec(given)  # Refuses wrong sizes before the weights, which may have to be downloaded.
    identity = checkpoint.identity() if identity is None else identity
    model = checkpoint.load(runner.device, DTYPES[dtype])
    spec = checkpoint.fitted_spec(given, runner.cache_room_bytes(), model.cache_shape.bytes_per_position)
    drafter = TorchDrafter(model, replace(spec, identity=identity), runner)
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


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
