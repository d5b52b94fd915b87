"""The model's work in a step, cut into stages over fixed buffers so that a GPU can replay them as graphs.

A step stores its new rows, runs one block for each request that wants drafts, and then picks the drafts position by
position. Blocks run in groups, each padded to the length of its longest context, so their cost follows the context and
not the window.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsparkd.spec import Geometry
from dsparkd.torch_drafter.cache import PAGE_POSITIONS, SPARE_PAGE, PagedCache
from dsparkd.torch_drafter.model import KeysValues, Model
from dsparkd.torch_drafter.runner import Runner, Stage, doubling_sizes

# Bounds the keys and values that a group of blocks gathers for one layer. The longest window has one page more.
MAX_GROUP_PAGES = 1024


class NewRows(NamedTuple):
    slot: int
    first_row: int
    row_count: int
    first_pos: int


class Request(NamedTuple):
    slot: int
    begin: int
    anchor_token: int
    anchor_pos: int


class Picks(NamedTuple):
    """Each is [requests, num_spec], and holds leftovers after the last position that was picked."""

    ids: NDArray[np.int64]
    confidences: NDArray[np.float32]
    margins: NDArray[np.float32]


class SizedStages:
    """One stage, built for each batch size that the runner wants."""

    def __init__(self, runner: Runner, limit: int, stage: Callable[[int], None]) -> None:
        self._sizes = runner.sizes(limit)
        # Largest first, so that the smaller ones fit in the memory that it leaves in the pool.
        self._stages: dict[int, Stage] = {size: runner.compile(partial(stage, size)) for size in reversed(self._sizes)}

    def run(self, count: int) -> None:
        self._stages[self._sizes[bisect_left(self._sizes, count)]]()


class Pipeline:
    """Build it and call it inside `runner.running()`."""

    def __init__(self, model: Model, geometry: Geometry, runner: Runner) -> None:
        self._model = model
        self._geometry = geometry
        self._dtype = model.fc.weight.dtype
        config, slots, drafts = model.config, geometry.max_slots, geometry.num_spec
        zeros = partial(torch.zeros, device=runner.device)

        self._rows = zeros(geometry.max_rows * geometry.row_bytes, dtype=torch.uint8)
        self._row_places = zeros((geometry.max_rows, 2), dtype=torch.int64)
        self._row_is_finite = zeros(geometry.max_rows, dtype=torch.bool)

        self._requests = zeros((slots, len(Request._fields)), dtype=torch.int64)
        self._page_table = zeros(MAX_GROUP_PAGES + 1, dtype=torch.int64)
        self._last_position = zeros((), dtype=torch.int64)
        self._hidden = zeros((slots, drafts, config.hidden_size), dtype=self._dtype)
        self._markov_state = zeros((slots, config.markov_rank), dtype=self._dtype)
        self._logits = zeros((drafts, slots, config.draft_vocab_size), dtype=torch.float32)
        self._tokens = zeros((slots, 1 + drafts), dtype=torch.int64)  # The anchor, then the drafts.
        self._confidences = zeros((slots, drafts), dtype=torch.float32)
        self._margins = zeros((slots, drafts), dtype=torch.float32)
        self._request_count = 0

        self.cache = PagedCache(config, geometry, self._dtype, runner)

        # By the bytes in a row. With one tap the two are equal, and rows are always whole.
        self._stores = {
            row_bytes: SizedStages(runner, geometry.max_rows, partial(self._store_stage, row_bytes))
            for row_bytes in dict.fromkeys([geometry.row_bytes, geometry.projected_row_bytes])
        }
        self._context_sizes = doubling_sizes(self.cache.max_pages_per_slot)
        self._blocks = {
            pages: SizedStages(runner, self._group_limit(pages), partial(self._block_stage, pages))
            for pages in reversed(self._context_sizes)
        }
        self._picks = [SizedStages(runner, slots, partial(self._pick_stage, index)) for index in range(drafts)]

    def limit_positions(self, max_model_len: int) -> None:
        self._last_position.fill_(max_model_len - 1)

    def store(self, rows: NDArray[np.uint8], runs: Sequence[NewRows]) -> None:
        """The cache must hold the runs' positions. Rows that no run claims go to the spare page."""
        if len(rows) == 0:
            return
        places = np.full((self._geometry.max_rows, 2), (SPARE_PAGE, 0), dtype=np.int64)
        for run in runs:
            pages, end = self.cache.pages_of(run.slot), run.first_pos + run.row_count
            positions = np.arange(run.first_pos, end)
            skipped = run.first_pos // PAGE_POSITIONS - pages.numbers.start
            claimed = places[run.first_row : run.first_row + run.row_count]
            claimed[:, 0] = np.take(pages.held[skipped:], positions // PAGE_POSITIONS - pages.numbers.start - skipped)
            claimed[:, 1] = positions
        _upload(self._row_places, places)
        # As bytes, because rows on the wire need not be aligned.
        _upload(self._rows[: rows.size], rows.reshape(-1))
        self._stores[rows.shape[1]].run(len(rows))

    def finite_rows(self) -> NDArray[np.bool_]:
        """Which rows of the last `store` were usable."""
        return self._row_is_finite.cpu().numpy()

    def groups(self, slots: Sequence[int]) -> Iterator[list[int]]:
        """Splits indices into `slots` into as few groups as can each begin their blocks together."""
        waiting = sorted(range(len(slots)), key=lambda index: self._context_size(slots[index]), reverse=True)
        while waiting:
            count = self._group_limit(self._context_size(slots[waiting[0]]))
            yield waiting[:count]
            waiting = waiting[count:]

    def begin_blocks(self, requests: Sequence[Request]) -> None:
        """For one group."""
        pages = max(self._context_size(request.slot) for request in requests)
        table = np.full((len(requests), pages), SPARE_PAGE, dtype=np.int64)
        for row, request in zip(table, requests, strict=True):
            held = self.cache.pages_of(request.slot).held
            row[: len(held)] = held
        # Padding sees no context, so it may read whatever pages are left in the table.
        _upload(self._page_table[: table.size], table.reshape(-1))
        padding = [Request(0, 0, 0, 0)] * (self._geometry.max_slots - len(requests))
        _upload(self._requests, np.array([*requests, *padding], dtype=np.int64))
        self._request_count = len(requests)
        self._blocks[pages].run(len(requests))

    def pick(self, index: int) -> None:
        """Takes the best token as draft `index` of every request. Call it for 0, 1, 2 and so on."""
        self._picks[index].run(self._request_count)

    def logits(self, index: int) -> NDArray[np.float32]:
        """What `pick(index)` chose from, with the heads' terms: a logit for each draft token."""
        return self._logits[index, : self._request_count].cpu().numpy()

    def replace_pick(self, index: int, request: int, token: int) -> None:
        self._tokens[request, 1 + index].fill_(token)

    def picks(self) -> Picks:
        outputs = (self._tokens[:, 1:], self._confidences, self._margins)
        return Picks(*(output[: self._request_count].cpu().numpy() for output in outputs))

    def _context_size(self, slot: int) -> int:
        """In pages, rounded up to a size that there are stages for."""
        return self._context_sizes[bisect_left(self._context_sizes, len(self.cache.pages_of(slot).held))]

    def _group_limit(self, pages: int) -> int:
        return max(1, min(self._geometry.max_slots, MAX_GROUP_PAGES // pages))

    def _store_stage(self, row_bytes: int, size: int) -> None:
        pages, positions = self._row_places[:size].unbind(dim=1)
        rows = self._rows[: size * row_bytes].view(size, row_bytes).view(torch.bfloat16).to(self._dtype)
        context = self._model.context if row_bytes == self._geometry.row_bytes else self._model.projected_context
        cells = positions % PAGE_POSITIONS
        finite = self._row_is_finite[:size].fill_(True)
        for cached, layer in zip(self.cache.layers, context(rows, positions), strict=True):
            for pool, fresh in zip(cached, layer, strict=True):
                finite &= fresh.isfinite().flatten(1).all(dim=1)
                # A masked NaN still poisons attention (0 * NaN), so none may ever enter the cache.
                pool[pages, cells] = fresh.nan_to_num(0.0, 0.0, 0.0)

    def _block_stage(self, pages: int, size: int) -> None:
        _, begins, anchor_tokens, anchor_positions = self._requests[:size].unbind(dim=1)
        config = self._model.config
        arange = partial(torch.arange, device=begins.device)
        rows = arange(config.block_size)

        cell_positions = (begins - begins % PAGE_POSITIONS)[:, None] + arange(pages * PAGE_POSITIONS)
        in_range = (begins[:, None] <= cell_positions) & (cell_positions < anchor_positions[:, None])

        def visible_under(sliding_window: int, causal: bool) -> Tensor:
            seen = in_range[:, None].expand(-1, len(rows), -1)
            if sliding_window:
                edges = anchor_positions[:, None] - sliding_window + (rows + 1) * int(config.window_moves)
                seen = seen & (edges[:, :, None] <= cell_positions[:, None])
            own = seen.new_ones(size, len(rows), len(rows))
            return torch.cat([seen, own.tril() if causal else own], dim=2)

        masks = [tuple(layer) for layer in config.layers]
        visible = {mask: visible_under(*mask) for mask in dict.fromkeys(masks)}
        positions = torch.minimum(anchor_positions[:, None] + rows, self._last_position)
        table = self._page_table[: size * pages].view(size, pages)
        context = (KeysValues(*(pool[table].flatten(1, 2) for pool in cached)) for cached in self.cache.layers)

        # The whole block runs even for fewer drafts: its rows see each other.
        hidden = self._model.block(
            anchor_tokens[:, None], positions[:, None], context, [visible[mask] for mask in masks]
        )
        self._hidden[:size] = hidden[:, 0, config.first_row : config.first_row + self._geometry.num_spec]
        self._logits[:, :size] = self._model.base_logits(self._hidden[:size]).transpose(0, 1)
        self._tokens[:size, 0] = anchor_tokens
        self._markov_state.zero_()

    def _pick_stage(self, index: int, size: int) -> None:
        hidden, previous, logits = self._hidden[:size, index], self._tokens[:size, index], self._logits[index, :size]
        if self._model.markov_head is not None:
            bias, self._markov_state[:size] = self._model.markov_head(hidden, previous, self._markov_state[:size])
            logits += bias
        draft_tokens = self._model.draft_tokens
        if self._model.candidate_selector is not None:
            self._model.candidate_selector.rescore(logits, hidden, previous, draft_tokens)
        best, places = logits.max(dim=1)  # Unlike topk, it promises the lowest id on a tie.
        self._tokens[:size, 1 + index] = places if draft_tokens is None else draft_tokens[places]
        self._margins[:size, index] = best - logits.scatter(1, places[:, None], -torch.inf).amax(dim=1)
        self._confidences[:size, index] = self._model.confidence(hidden, previous)


def _upload(destination: Tensor, source: NDArray[np.uint8] | NDArray[np.int64]) -> None:
    # CUDA stages ordinary memory before the call returns, and reads the registered arena in place.
    destination.copy_(torch.from_numpy(source), non_blocking=True)
