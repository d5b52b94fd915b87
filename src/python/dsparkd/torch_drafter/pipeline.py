"""The model's work in a step, cut into stages over fixed buffers so that a GPU can replay them as graphs.

A step uploads its plan and its rows, and stores the rows. It runs the blocks of all requests in one pass over the
weights, and picks the drafts position by position. Nothing in between needs the host, so it waits only once, for the
download of the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsparkd.spec import Geometry
from dsparkd.torch_drafter.attention import Contexts
from dsparkd.torch_drafter.cache import PagedCache
from dsparkd.torch_drafter.kernels import Kernels
from dsparkd.torch_drafter.model import Model
from dsparkd.torch_drafter.picking import LowRankBias, draw, with_bias
from dsparkd.torch_drafter.plan import NO_TICKET, Plan, Request, make_results
from dsparkd.torch_drafter.runner import Runner
from dsparkd.torch_drafter.stages import Compiler, SizedStages


class Pipeline:
    """Build it inside `runner.running()`."""

    def __init__(self, model: Model, geometry: Geometry, runner: Runner, kernels: Kernels, compiler: Compiler) -> None:
        self._model = model
        self._geometry = geometry
        self._runner = runner
        self.kernels = kernels
        config, slots, drafts = model.config, geometry.max_slots, geometry.num_spec
        empty = partial(torch.empty, device=runner.device, dtype=model.fc.weight.dtype)

        self._rows = torch.zeros(geometry.max_rows * geometry.row_bytes, dtype=torch.uint8, device=runner.device)
        self._hidden = empty((slots, drafts, config.hidden_size))
        self._markov_state = empty((slots, config.markov_rank))
        self._logits = empty((slots, drafts, model.lm_head.out_features))
        # The anchor, then the drafts.
        self._tokens = torch.zeros((slots, 1 + drafts), dtype=torch.int64, device=runner.device)

        self.cache = PagedCache(model.cache_shape, geometry, runner)
        self._plan = Plan(geometry, self.cache, runner)
        self._download = make_results(geometry, runner)
        (self._results,) = self._download.tables

        # By the bytes in a row. With one tap the two are equal, and rows are always whole.
        self._stores = {
            row_bytes: SizedStages(compiler, geometry.max_rows, partial(self._store_stage, row_bytes))
            for row_bytes in dict.fromkeys([geometry.row_bytes, geometry.projected_row_bytes])
        }
        self._block = SizedStages(compiler, slots, self._block_stage)
        self._picks = {
            (position, samples): SizedStages(compiler, slots, partial(self._pick_stage, position, samples))
            for position in range(drafts)
            for samples in (False, True)
        }
        self._finish = SizedStages(compiler, slots, self._finish_stage)

    def step(self, rows: NDArray[np.uint8], requests: Sequence[Request], max_model_len: int) -> NDArray[np.void]:
        """The requests that want drafts come first, and the cache holds the ranges of all.

        Gives a record of `make_results` for each, valid until the next step. What was not asked for has leftovers.
        """
        drafting = sum(request.wanted > 0 for request in requests)
        samples = any(request.seed is not None for request in requests)
        store = self._stores[rows.shape[1]]
        with self._runner.running():
            self._plan.send(requests, store.padded(len(rows)), self._block.padded(drafting), max_model_len - 1)
            if len(rows):
                # As bytes, because rows on the wire need not be aligned. CUDA reads the registered arena in place.
                self._rows[: rows.size].copy_(torch.from_numpy(rows.reshape(-1)), non_blocking=True)
                store.run(len(rows))
            if drafting:
                self._block.run(drafting)
                for position in range(max(request.wanted for request in requests)):
                    self._picks[position, samples].run(drafting)
                self._finish.run(drafting)
            self._download.download(len(requests))
        return self._results.host[: len(requests)]

    def _store_stage(self, row_bytes: int, size: int) -> None:
        plan = {name: field[:size] for name, field in self._plan.rows.device.items()}
        rows = self._rows[: size * row_bytes].view(size, row_bytes).view(torch.bfloat16).to(self._hidden.dtype)
        context = self._model.context if row_bytes == self._geometry.row_bytes else self._model.projected_context
        finite = self.cache.write(plan["page"], plan["position"], context(rows, plan["position"], self.kernels))
        self._results.device["non_finite_rows"].zero_().index_add_(0, plan["request"], (~finite).int())

    def _block_stage(self, size: int) -> None:
        plan = {name: field[:size] for name, field in self._plan.requests.device.items()}
        model, config = self._model, self._model.config
        contexts = Contexts(plan["begin"], plan["end"], plan["page_table"])
        attends = [
            partial(self.kernels.attend, cached=cached, contexts=contexts, rule=rule)
            for cached, rule in zip(self.cache.layers, model.attention_rules, strict=True)
        ]
        # The whole block runs even for fewer drafts: its rows see each other.
        rows = torch.arange(config.block_size, device=self._runner.device)
        positions = torch.minimum(plan["end"][:, None] + rows, plan["last_position"][:, None])
        hidden = model.run_blocks(plan["anchor_token"][:, None], positions[:, None], attends, self.kernels)
        self._hidden[:size] = hidden[:, 0].narrow(1, config.first_row, self._geometry.num_spec)
        torch.mm(self._hidden[:size].flatten(0, 1), model.lm_head.weight.T, out=self._logits[:size].flatten(0, 1))
        self._tokens[:size, 0] = plan["anchor_token"]
        self._markov_state[:size].zero_()

    def _pick_stage(self, position: int, samples: bool, size: int) -> None:
        results = self._results.device
        scores = self.kernels.score(*self._logits_of(position, size), want_tiles=samples)
        results["margins"][:size, position] = scores.margin
        picked = scores.best
        if scores.tiles is not None:
            tickets = self._plan.requests.device["tickets"][:size, position]
            drawn, results["support"][:size, position], results["counts"][:size, position] = draw(scores.tiles, tickets)
            # With fewer logits than candidates, a NaN could lead the draw into a tile's padding.
            picked = torch.where(tickets == NO_TICKET, picked, drawn.clamp(max=self._logits.shape[2] - 1))
        draft_tokens = self._model.draft_tokens
        self._tokens[:size, 1 + position] = picked if draft_tokens is None else draft_tokens[picked]

    def _logits_of(self, position: int, size: int) -> tuple[Tensor, LowRankBias | None]:
        """With the terms of the heads that read the draft before."""
        model, hidden, previous = self._model, self._hidden[:size, position], self._tokens[:size, position]
        logits, bias = model.scale_logits(self._logits[:size, position]), None
        if model.markov_head is not None:
            bias, self._markov_state[:size] = model.markov_head(hidden, previous, self._markov_state[:size])
        if model.candidate_selector is None:
            return logits, bias
        return model.candidate_selector(with_bias(logits, bias), hidden, previous, model.draft_tokens), None

    def _finish_stage(self, size: int) -> None:
        results, tokens = self._results.device, self._tokens[:size]
        results["ids"][:size] = tokens[:, 1:]
        results["confidences"][:size] = self._model.confidence(self._hidden[:size], tokens[:, :-1])
