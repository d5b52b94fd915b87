"""The keys and values of every request's context, in pages, so that memory follows the context and not the window."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsparkd.spec import Geometry
from dsparkd.torch_drafter.attention import BLANK_PAGE, PAGE_POSITIONS, KeysValues
from dsparkd.torch_drafter.runner import Runner

# Takes the rows of padding and of refused entries, and rows that are not finite. Nothing reads it.
TRASH_PAGE = BLANK_PAGE + 1
FIRST_REQUEST_PAGE = TRASH_PAGE + 1


class CacheShape(NamedTuple):
    """What a model keeps for one position."""

    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    # Each key is its own value.
    shares_keys: bool = False
    # Of the state that an autoregressive drafter goes on from.
    state_width: int = 0

    @property
    def parts(self) -> int:
        return 1 if self.shares_keys else 2

    @property
    def key_value_width(self) -> int:
        return self.layers * self.parts * self.heads * self.head_dim

    @property
    def bytes_per_position(self) -> int:
        return (self.key_value_width + self.state_width) * self.dtype.itemsize


class PagedCache:
    """Nothing in a page is ever erased: attention sees only the cells of a request's range."""

    def __init__(self, shape: CacheShape, geometry: Geometry, runner: Runner) -> None:
        # A window need not start where a page does.
        pages_per_slot = 1 + math.ceil((geometry.window - 1) / PAGE_POSITIONS)
        # A row for each slot, laid out as `Contexts.page_table` is.
        self.page_table = np.full((geometry.max_slots, pages_per_slot), BLANK_PAGE, np.int64)
        sizes = [PAGE_POSITIONS * width for width in (shape.key_value_width, shape.state_width)]
        self._pool = runner.make_pool(FIRST_REQUEST_PAGE + self.page_table.size, (sum(sizes),), shape.dtype)
        cells, states = self._pool.pages.split_with_sizes(sizes, dim=1)
        self._cells = cells.view(len(cells), shape.layers, shape.parts, PAGE_POSITIONS, shape.heads, shape.head_dim)
        self.states = states.view(len(states), PAGE_POSITIONS, shape.state_width)
        # For each layer, [pages, PAGE_POSITIONS, heads, head_dim].
        self.layers = [KeysValues(layer[:, 0], layer[:, -1]) for layer in self._cells.unbind(dim=1)]
        self._free = list(reversed(range(FIRST_REQUEST_PAGE, len(self._pool.pages))))
        self.capacity_pages = len(self._free)
        # For each slot, the values of position // PAGE_POSITIONS that it has a page for.
        self._held = [range(0)] * geometry.max_slots

    def pages_in_use(self) -> int:
        return self.capacity_pages - len(self._free)

    def hold(self, slot: int, begin: int, end: int) -> bool:
        """Gives the slot the pages of just these positions. False, with nothing changed, if the pool has too few."""
        before, after = self._held[slot], range(begin // PAGE_POSITIONS, -(-end // PAGE_POSITIONS))
        if after == before:
            return True
        if len(after) - len(before) > len(self._free):
            return False
        ring = self.page_table[slot]
        for column in (number % len(ring) for number in before if number not in after):
            self._free.append(int(ring[column]))
            ring[column] = BLANK_PAGE
        for column in (number % len(ring) for number in after if number not in before):
            ring[column] = self._free.pop()
        self._held[slot] = after
        return True

    def release(self, slot: int) -> None:
        ring = self.page_table[slot]
        for number in self._held[slot]:
            self._pool.discard(int(ring[number % len(ring)]))
        self.hold(slot, 0, 0)

    def pages_of(self, slots: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.page_table[slots, positions // PAGE_POSITIONS % self.page_table.shape[1]]

    def write(self, pages: Tensor, positions: Tensor, layers: list[KeysValues], first_layer: int = 0) -> Tensor:
        """Stores each layer's [rows, heads, head_dim], and says which rows were finite. Others are not stored."""
        cells = self._cells.narrow(1, first_layer, len(layers))
        fresh = torch.stack([part for layer in layers for part in layer[: cells.shape[2]]], dim=1)
        return _write_finite(cells.flatten(1, 2).transpose(1, 2), pages, positions, fresh)

    def write_states(self, pages: Tensor, positions: Tensor, states: Tensor) -> Tensor:
        return _write_finite(self.states, pages, positions, states)


def _write_finite(cells: Tensor, pages: Tensor, positions: Tensor, fresh: Tensor) -> Tensor:
    """A masked NaN still poisons plain attention (0 * NaN), so none may enter a page that is read."""
    finite = fresh.flatten(1).sum(dim=1, dtype=torch.float32).isfinite()
    cells[torch.where(finite, pages, TRASH_PAGE), positions % PAGE_POSITIONS] = fresh
    return finite
