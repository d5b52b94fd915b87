"""Counts what a step asks of a GPU, without one: it runs the GPU's code on tensors that have shapes and no data.

Each operation counts as one launch, which reads each input once and writes each output once. One that looks rows up, or
writes into chosen rows, moves only those. Attention reads the live cache. Nothing is credited to the GPU's own caches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
import workload
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from dsparkd.torch_drafter.gpu import TritonKernels
from dsparkd.torch_drafter.model import Model
from dsparkd.torch_drafter.pipeline import Pipeline
from dsparkd.torch_drafter.runner import Pool, Runner
from dsparkd.torch_drafter.stages import PaddingCompiler

META = torch.device("meta")
LOOKUPS = {"embedding", "gather", "index"}
ALLOCATIONS = {"empty", "empty_like", "new_empty"}


@dataclass
class Counts:
    launches: int = 0
    device_bytes: int = 0
    live_cache_bytes: int = 0
    # The bytes of each copy.
    uploads: list[int] = field(default_factory=list)
    downloads: list[int] = field(default_factory=list)
    waits: int = 0
    # Each launch of a kernel of ours: the kernel, its arguments and its keyword arguments.
    triton_calls: list[tuple[JITFunction, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)


class Counter(TorchDispatchMode):
    """An operation that needs a value on the host fails, since there are none. So no wait can go uncounted."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name == "copy_" and args[0].device != args[1].device:
            (self._counts.uploads if args[0].is_meta else self._counts.downloads).append(args[0].nbytes)
            self._counts.waits += not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            return args[0]
        result = operation(*args, **kwargs)
        inputs, outputs = _tensors((args, {**kwargs, "out": None})), _tensors(result)
        storages = {tensor.untyped_storage()._cdata for tensor in inputs}
        writes = any(argument.alias_info and argument.alias_info.is_write for argument in operation._schema.arguments)
        if name in ALLOCATIONS or (not writes and all(t.untyped_storage()._cdata in storages for t in outputs)):
            return result
        if name in LOOKUPS:
            inputs = [*inputs[1:], *outputs]
        elif name == "index_put_":
            inputs, outputs = inputs[1:], inputs[-1:]
        elif name == "copy_":
            inputs = inputs[1:]
        self._counts.launches += 1
        self._counts.device_bytes += sum(map(_bytes, inputs + outputs))
        return result


class CountingRunner(Runner):
    counts: Counts

    def make_pool(self, count: int, page_shape: tuple[int, ...], dtype: torch.dtype) -> Pool:
        return Pool(torch.empty((count, *page_shape), dtype=dtype, device=META), lambda _: None)

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running():
            yield
        self.counts.waits += 1


def count_step(model: Model, lengths: Sequence[int], sampled: bool = False) -> Counts:
    """A decode round of a worker with 256 slots. The model is on the meta device."""
    runner, geometry = CountingRunner(META), workload.geometry_for(model, max(workload.BATCHES))
    runner.counts = counts = Counts()
    pipeline = Pipeline(model, geometry, runner, TritonKernels(), PaddingCompiler())
    requests = workload.decode_round(pipeline, lengths, sampled)
    rows = workload.random_rows(geometry)[: workload.NEW_ROWS * len(requests)]
    counts.live_cache_bytes = workload.live_cache_bytes(model, requests)
    pools = [pool for layer in pipeline.cache.layers for pool in layer]

    def bytes_of(tensor: Tensor) -> int:
        return counts.live_cache_bytes // len(pools) if any(tensor is pool for pool in pools) else _bytes(tensor)

    with patch.object(JITFunction, "run", _counted_launch(counts, bytes_of)), Counter(counts):
        pipeline.step(rows, requests, workload.MAX_MODEL_LEN)
    return counts


def _counted_launch(counts: Counts, bytes_of: Callable[[Tensor], int]) -> Callable[..., None]:
    def launch(kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
        counts.launches += 1
        counts.device_bytes += sum(map(bytes_of, _tensors(args)))
        counts.triton_calls.append((kernel, args, kwargs))

    return launch


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _bytes(tensor: Tensor) -> int:
    """A dimension that was only expanded takes no memory."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
