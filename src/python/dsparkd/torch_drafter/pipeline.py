"""The model's work in a step, cut into stages over fixed buffers so that a GPU can replay them as graphs.

A step uploads its plan and its rows, and stores the rows. It picks the drafts position by position, and every
pass over the weights serves all requests. Nothing in between needs the host, so it waits only once, for the download of
the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from dsparkd.spec import Geometry
from dsparkd.torch_drafter.cache import PagedCache
from dsparkd.torch_drafter.drafting import drafting_for
from dsparkd.torch_drafter.kernels import Kernels
from dsparkd.torch_drafter.network import Network
from dsparkd.torch_drafter.picking import draw
from dsparkd.torch_drafter.plan import NO_TICKET, Plan, Request, make_results
from dsparkd.torch_drafter.runner import Runner
from dsparkd.torch_drafter.stages import Compiler, SizedStages


class Pipeline:
    """Build it inside `runner.running()`."""

    def __init__(
        self, model: Network, geometry: Geometry, runner: Runner, kernels: Kernels, compiler: Compiler
    ) -> None:
        self._model = model
        self._geometry = geometry
        self._runner = runner
        self.kernels = kernels
        slots, drafts = geometry.max_slots, geometry.num_spec

        self._rows = torch.zeros(geometry.max_rows * geometry.row_bytes, dtype=torch.uint8, device=runner.device)
        # The anchor, then the drafts.
        self._tokens = torch.zeros((slots, 1 + drafts), dtype=torch.int64, device=runner.device)

        self.cache = PagedCache(model.cache_shape, geometry, runner)
        self._plan = Plan(geometry, self.cache, runner)
        self._drafting = drafting_for(model, geometry, self.cache, self._plan, kernels)
        self._download = make_results(geometry, runner)
        (self._results,) = self._download.tables

        # By the bytes in a row. With one tap the two are equal, and rows are always whole.
        self._stores = {
            row_bytes: SizedStages(compiler, geometry.max_rows, partial(self._store_stage, row_bytes))
            for row_bytes in dict.fromkeys([geometry.row_bytes, geometry.projected_row_bytes])
        }
        self._begin = SizedStages(compiler, slots, self._begin_stage)
        self._picks = {
            (position, samples): SizedStages(compiler, slots, partial(self._pick_stage, position, samples))
            for position in range(drafts)
            for samples in (False, True)
        }
        self._finish = SizedStages(compiler, slots, self._finish_stage)

    def step(
        self,
        rows: NDArray[np.uint8],
        requests: Sequence[Request],
        max_model_len: int,
        tokens: NDArray[np.int32] | None = None,
    ) -> NDArray[np.void]:
        """The requests that want drafts come first, and the cache holds the ranges of all.

        Gives a record of `make_results` for each, valid until the next step. What was not asked for has leftovers.
        """
        drafting = sum(request.wanted > 0 for request in requests)
        samples = any(request.seed is not None for request in requests)
        store = self._stores[rows.shape[1]]
        with self._runner.running():
            self._plan.send(requests, tokens, store.padded(len(rows)), self._begin.padded(drafting), max_model_len - 1)
            if len(rows):
                # As bytes, because rows on the wire need not be aligned. CUDA reads the registered arena in place.
                self._rows[: rows.size].copy_(torch.from_numpy(rows.reshape(-1)), non_blocking=True)
                store.run(len(rows))
            if drafting:
                self._begin.run(drafting)
                for position in range(max(request.wanted for request in requests)):
                    self._picks[position, samples].run(drafting)
                self._finish.run(drafting)
            self._download.download(len(requests))
        return self._results.host[: len(requests)]

    def _store_stage(self, row_bytes: int, size: int) -> None:
        rows = self._rows[: size * row_bytes].view(size, row_bytes).view(torch.bfloat16).to(self._model.dtype)
        finite = self._drafting.store(rows, projected=row_bytes != self._geometry.row_bytes)
        owners = self._plan.rows.device["request"][:size]
        self._results.device["non_finite_rows"].zero_().index_add_(0, owners, (~finite).int())

    def _begin_stage(self, size: int) -> None:
        self._tokens[:size, 0] = self._plan.requests.device["anchor_token"][:size]
        self._drafting.begin(size)

    def _pick_stage(self, position: int, samples: bool, size: int) -> None:
        results = self._results.device
        scores = self.kernels.score(*self._drafting.logits(position, self._tokens[:size, position]), want_tiles=samples)
        results["margins"][:size, position] = scores.margin
        picked = scores.best
        if scores.tiles is not None:
            tickets = self._plan.requests.device["tickets"][:size, position]
            drawn, results["support"][:size, position], results["counts"][:size, position] = draw(scores.tiles, tickets)
            # With fewer logits than candidates, a NaN could lead the draw into a tile's padding.
            picked = torch.where(tickets == NO_TICKET, picked, drawn.clamp(max=self._model.config.draft_vocab_size - 1))
        draft_tokens = self._model.draft_tokens
        self._tokens[:size, 1 + position] = picked if draft_tokens is None else draft_tokens[picked]

    def _finish_stage(self, size: int) -> None:
        results, tokens = self._results.device, self._tokens[:size]
        results["ids"][:size] = tokens[:, 1:]
        results["confidences"][:size] = self._drafting.confidences(tokens)
