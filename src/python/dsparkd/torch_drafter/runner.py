"""The device that a drafter runs on: its memory, its stream and its fast path."""

from __future__ import annotations

import logging
import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dsparkd import _core
from dsparkd.torch_drafter.kernels import Kernels
from dsparkd.torch_drafter.stages import Compiler, CudaGraphCompiler

# Of a GPU's free memory. The rest is for the stages' temporaries.
GPU_POOL_SHARE = 0.7
# Python's mmap has a name for it only from 3.13 on.
MAP_NORESERVE = 0x4000

log = logging.getLogger("dsparkd")


class Pool(NamedTuple):
    """Pages that start as zeros and never move. `discard(index)` says that a page's contents are no longer needed."""

    pages: torch.Tensor
    discard: Callable[[int], None]


class FastPath(NamedTuple):
    kernels: Kernels
    make_compiler: Callable[[], Compiler]


class Runner:
    """The CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def fast_path(self) -> FastPath | None:
        """What may serve in place of plain PyTorch, if it passes the self-check."""
        return None

    def host_buffer(self, size: int) -> torch.Tensor:
        """Zeroed bytes that the device can copy to and from while the host goes on."""
        return torch.zeros(size, dtype=torch.uint8, device="cpu")

    def cache_room_bytes(self) -> int:
        return _core.free_memory_bytes()

    def make_pool(self, count: int, page_shape: tuple[int, ...], dtype: torch.dtype) -> Pool:
        """Up to `count` pages. Here a page takes memory only from its first use until it is discarded."""
        page_bytes = math.prod(page_shape) * dtype.itemsize
        count = max(1, min(count, self.cache_room_bytes() // page_bytes))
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
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def fast_path(self) -> FastPath:
        from dsparkd.torch_drafter.gpu import TritonKernels

        return FastPath(TritonKernels(), partial(CudaGraphCompiler, self._stream))

    def host_buffer(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def cache_room_bytes(self) -> int:
        torch.cuda.empty_cache()
        return int(GPU_POOL_SHARE * torch.cuda.mem_get_info(self.device)[0])

    def make_pool(self, count: int, page_shape: tuple[int, ...], dtype: torch.dtype) -> Pool:
        """Graphs need memory that stays in place, so it is all taken now."""
        fitting = self.cache_room_bytes() // (math.prod(page_shape) * dtype.itemsize)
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


def _unregister(arena: NDArray[np.uint8]) -> None:
    torch.cuda.cudart().cudaHostUnregister(arena.ctypes.data)  # type: ignore[no-untyped-call]
