"""The keys and values of every request's context, in pages, so that memory follows the context and not the window."""

from __future__ import annotations

from typing import NamedTuple

import torch

from dsparkd.spec import Geometry
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import KeysValues
from dsparkd.torch_drafter.runner import Runner

PAGE_POSITIONS = 64
# Takes the rows of padding and of refused entries. No request owns it.
SPARE_PAGE = 0


class Pages(NamedTuple):
    """A slot's position p is in cell p % PAGE_POSITIONS of page `held[p // PAGE_POSITIONS - numbers.start]`."""

    numbers: range
    held: list[int]


NO_PAGES = Pages(range(0), [])


class PagedCache:
    """Nothing in a page is ever erased: a block sees only the cells of its request's range."""

    def __init__(self, config: Config, geometry: Geometry, dtype: torch.dtype, runner: Runner) -> None:
        # A window need not start where a page does.
        self.max_pages_per_slot = 1 + (geometry.window + PAGE_POSITIONS - 2) // PAGE_POSITIONS
        page_shape = (config.num_hidden_layers, 2, PAGE_POSITIONS, config.num_key_value_heads, config.head_dim)
        self._pool = runner.make_pool(1 + geometry.max_slots * self.max_pages_per_slot, page_shape, dtype)
        # For each layer, [pages, PAGE_POSITIONS, heads, head_dim].
        self.layers = [KeysValues(*layer.unbind(dim=1)) for layer in self._pool.pages.unbind(dim=1)]
        self._free = list(range(len(self._pool.pages) - 1, SPARE_PAGE, -1))
        self._slots: dict[int, Pages] = {}

    def pages_of(self, slot: int) -> Pages:
        return self._slots.get(slot, NO_PAGES)

    def pages_in_use(self) -> int:
        return sum(len(pages.held) for pages in self._slots.values())

    def hold(self, slot: int, begin: int, end: int) -> bool:
        """Gives the slot the pages of just these positions. False, with nothing changed, if the pool has too few."""
        before = self.pages_of(slot)
        numbers = range(begin // PAGE_POSITIONS, -(-end // PAGE_POSITIONS))
        if numbers == before.numbers:
            return True
        if len(numbers) - len(before.numbers) > len(self._free):
            return False
        kept = dict(zip(*before, strict=True))
        self._free += [page for number, page in kept.items() if number not in numbers]
        self._slots[slot] = Pages(numbers, [kept[n] if n in kept else self._free.pop() for n in numbers])
        return True

    def release(self, slot: int) -> None:
        for page in self._slots.pop(slot, NO_PAGES).held:
            self._pool.discard(page)
            self._free.append(page)
