"""How the pipeline's stages get run: called one operation at a time, or replayed as CUDA graphs."""

from __future__ import annotations

import gc
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

# Reads and writes only tensors that outlive it, with shapes that never change. With kernels that never wait for the
# device, it does not either.
Stage = Callable[[], None]

# Libraries pick kernels and allocate workspaces on first use, which they may not do during a capture.
RUNS_BEFORE_CAPTURE = 2


class Compiler:
    """Leaves each stage as it is, to run on exactly the rows and requests that came."""

    def sizes(self, limit: int) -> list[int]:
        """The ascending batch sizes to build stages for. A batch is padded to the next one."""
        return list(range(1, limit + 1))

    def compile(self, stage: Stage) -> Stage:
        return stage


class PaddingCompiler(Compiler):
    def sizes(self, limit: int) -> list[int]:
        """1, 2, 3, 4, 6, 8, 12 and so on, then `limit`: few graphs, and under a third of any batch is padding."""
        steps = {factor << power for factor in (1, 3) for power in range(limit.bit_length())}
        return [*sorted(size for size in steps if size < limit), limit]


class CudaGraphCompiler(PaddingCompiler):
    """A step is hundreds of small kernels, and launching them from Python would take longer than running them.

    Give each pipeline its own, since PyTorch does not let a pool be used again once its graphs are gone.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        # Freeing pinned memory or a graph calls CUDA, which must not happen by chance in the middle of a capture.
        gc.collect()
        self._stream = stream
        # Stages leave nothing behind in the pool and never overlap, so they can share one in any order.
        self._pool = torch.cuda.graph_pool_handle()

    def compile(self, stage: Stage) -> Stage:
        for _ in range(RUNS_BEFORE_CAPTURE):
            stage()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            stage()
        return graph.replay


class SizedStages:
    """One stage, built for each batch size that the compiler wants."""

    def __init__(self, compiler: Compiler, limit: int, stage: Callable[[int], None]) -> None:
        self._sizes = compiler.sizes(limit)
        # Largest first, so that the smaller ones fit in the memory that it leaves in the pool.
        self._stages = {size: compiler.compile(partial(stage, size)) for size in reversed(self._sizes)}

    def padded(self, count: int) -> int:
        return count and self._sizes[bisect_left(self._sizes, count)]

    def run(self, count: int) -> None:
        self._stages[self.padded(count)]()
