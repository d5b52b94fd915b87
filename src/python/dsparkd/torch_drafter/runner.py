"""How the pipeline's stages get run: called one operation at a time, or replayed as CUDA graphs."""

from __future__ import annotations

import logging
import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# Reads and writes only tensors that outlive it, with shapes that never change, and never waits for the device.
Stage = Callable[[], None]

# Libraries pick kernels and allocate workspaces on first use, which they may not do during a capture.
RUNS_BEFORE_CAPTURE = 2
# Of a GPU's free memory. The rest is for the stages' temporaries.
GPU_POOL_SHARE = 0.7
# Python's mmap has a name for it only from 3.13 on.
MAP_NORESERVE = 0x4000

log = logging.getLogger("dsparkd")


class Pool(NamedTuple):
    """Pages that start as zeros and never move. `discard(index)` says that a page's contents are no longer needed."""

    pages: torch.Tensor
    discard: Callable[[int], None]


class Runner:
    """Runs each stage as it is, on exactly the rows and requests that came."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def sizes(self, limit: int) -> list[int]:
        """The ascending batch sizes to build stages for. A batch is padded to the next one."""
        return list(range(1, limit + 1))

    def compile(self, stage: Stage) -> Stage:
        return stage

    def make_pool(self, count: int, page_shape: tuple[int, ...], dtype: torch.dtype) -> Pool:
        """Up to `count` pages. Here a page takes memory only from its first use until it is discarded."""
        page_bytes = math.prod(page_shape) * dtype.itemsize
        memory = mmap.mmap(-1, count * page_bytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)

        def discard(index: int) -> None:
            start = index * page_bytes + -index * page_bytes % mmap.PAGESIZE
            length = ((index + 1) * page_bytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if length > 0:
                memory.madvise(mmap.MADV_DONTNEED, start, length)

        return Pool(torch.frombuffer(memory, dtype=dtype).view(count, *page_shape), discard)

    def register(self, arena: NDArray[np.uint8]) -> None:
        """Lets the device read the arena directly, if it can."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds all work. When it ends, nothing is reading the arena any more."""
        with torch.inference_mode():
            yield


class CudaRunner(Runner):
    """A step is hundreds of small kernels, and launching them from Python would take longer than running them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # Stages leave nothing behind in the pool and never overlap, so they can share one in any order.
        self._pool = torch.cuda.graph_pool_handle()

    def sizes(self, limit: int) -> list[int]:
        return doubling_sizes(limit)

    def compile(self, stage: Stage) -> Stage:
        for _ in range(RUNS_BEFORE_CAPTURE):
            stage()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            stage()
        return graph.replay

    def make_pool(self, count: int, page_shape: tuple[int, ...], dtype: torch.dtype) -> Pool:
        """Graphs need memory that stays in place, so it is all taken now, and the requests share what fits."""
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        fitting = int(GPU_POOL_SHARE * free_bytes) // (math.prod(page_shape) * dtype.itemsize)
        return Pool(torch.zeros((min(count, fitting), *page_shape), dtype=dtype, device=self.device), lambda _: None)

    def register(self, arena: NDArray[np.uint8]) -> None:
        # The weights were uploaded on the default stream, which ours does not wait for.
        torch.cuda.synchronize(self.device)
        status = int(torch.cuda.cudart().cudaHostRegister(arena.ctypes.data, arena.nbytes, 0))  # type: ignore[no-untyped-call]
        if status == 0:
            weakref.finalize(self, _unregister, arena).atexit = False
            return
        # CUDA keeps the error until someone asks, and PyTorch asks after its next kernel. Let that be this one.
        with suppress(RuntimeError):
            torch.ones(1, device=self.device)
        log.warning(
            "CUDA could not register the %d MiB of receive buffers (cudaError %d), so rows take one more copy: "
            "lower max_rows, or raise the limit on locked memory (ulimit -l)",
            arena.nbytes >> 20,
            status,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        # The current device and stream belong to a thread, and steps come on another one than `prepare`.
        with torch.inference_mode(), torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()


def doubling_sizes(limit: int) -> list[int]:
    """1, 2, 4 and so on, then `limit`: few graphs, and less than half of any batch is padding."""
    return [1 << power for power in range((limit - 1).bit_length())] + [limit]


def _unregister(arena: NDArray[np.uint8]) -> None:
    torch.cuda.cudart().cudaHostUnregister(arena.ctypes.data)  # type: ignore[no-untyped-call]
