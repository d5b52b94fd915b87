"""The rows of tokens that are in vLLM's KV cache, so that a prefix-cache hit still gives the drafter its window.

A row is filed under the KV block that its token was computed into, not under the text. A request can therefore get only
the rows that belong to the very keys and values that it attends to. Whatever vLLM takes into account before it shares a
block (prefix, adapter, image, cache salt) holds here too, without our knowing of it.

That rests on seeing every write to a block. It cannot be used where blocks are also loaded from elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

NONE = -1


class RowCache:
    """Pages of one block's rows each, in at most `capacity_bytes`. The page that was used longest ago gives way."""

    def __init__(
        self, capacity_bytes: int, row_bytes: int, block_size: int, max_requests: int, max_positions: int
    ) -> None:
        self._capacity_bytes, self._block_size = capacity_bytes, block_size
        # The system commits this, and the rows, only as they are written.
        self._tables = np.zeros((max_requests, max_positions // block_size + 1), np.int32)
        # For each request, how many entries of its table vLLM gave with it.
        self._given_blocks = np.zeros(max_requests, np.int64)
        self.clear(row_bytes)

    def clear(self, row_bytes: int) -> None:
        """Drops every row. Those to come may have another size."""
        pages = max(1, self._capacity_bytes // (self._block_size * row_bytes))
        self._rows = np.empty((pages * self._block_size, row_bytes), np.uint8)
        self._positions = np.full((pages, self._block_size), NONE, np.int64)
        self._block_of_page = np.full(pages, NONE, np.int64)
        self._page_of_block = np.full(1, NONE, np.int64)
        self._used_at = np.zeros(pages, np.int64)
        self._clock = 0

    def add_request(self, request: int, blocks: Sequence[int], cached_tokens: int) -> None:
        blocks = blocks[: self._tables.shape[1]]
        self._tables[request, : len(blocks)] = blocks
        self._given_blocks[request] = len(blocks)
        # A hit that ends inside a block is served from a copy of it.
        if cached_tokens % self._block_size and cached_tokens // self._block_size < len(blocks):
            self._forget(blocks[cached_tokens // self._block_size])

    def record(
        self,
        requests: NDArray[np.int64],
        positions: NDArray[np.int64],
        kv_slots: NDArray[np.int64],
        rows: NDArray[np.uint8],
    ) -> bool:
        """Takes every token of a step. False if the KV slots are not laid out as assumed: drop the cache then."""
        blocks, offsets = np.divmod(kv_slots, self._block_size)
        places = positions // self._block_size
        given = places < self._given_blocks[requests]
        if (kv_slots < 0).any() or (offsets != positions % self._block_size).any():
            return False
        if (self._tables[requests[given], places[given]] != blocks[given]).any():
            return False
        self._tables[requests, places] = blocks

        self._give_pages(np.unique(blocks))
        pages = self._page_of_block[blocks]
        if (pages == NONE).any():
            kept = pages != NONE
            pages, offsets, positions, rows = pages[kept], offsets[kept], positions[kept], rows[kept]
        self._positions[pages, offsets] = positions
        self._rows[pages * self._block_size + offsets] = rows
        return True

    def rows_before(self, request: int, begin: int, end: int) -> NDArray[np.uint8]:
        """The request's rows from `begin` up to `end`, or as many of the last of them as are here without a gap."""
        positions = np.arange(begin, end)
        places, offsets = np.divmod(positions, self._block_size)
        blocks = self._tables[request, places]
        self._grow(int(blocks.max(initial=0)))
        pages = self._page_of_block[blocks]
        missing = np.flatnonzero((pages == NONE) | (self._positions[pages, offsets] != positions))
        first = missing[-1] + 1 if len(missing) else 0
        self._used_at[pages[first:]] = self._clock
        rows: NDArray[np.uint8] = self._rows[pages[first:] * self._block_size + offsets[first:]]
        return rows

    def _forget(self, block: int) -> None:
        self._grow(block)
        if (page := self._page_of_block[block]) != NONE:
            self._positions[page] = NONE

    def _grow(self, block: int) -> None:
        if block >= len(self._page_of_block):
            self._page_of_block = np.pad(self._page_of_block, (0, block + 1), constant_values=NONE)

    def _give_pages(self, blocks: NDArray[np.int64]) -> None:
        """Marks the blocks as used now, and finds pages for as many as it can of those that have none."""
        self._grow(int(blocks.max(initial=0)))
        self._clock += 1
        pages = self._page_of_block[blocks]
        self._used_at[pages[pages != NONE]] = self._clock
        new = blocks[pages == NONE][: len(self._used_at) - np.count_nonzero(pages != NONE)]
        if len(new) == 0:
            return
        taken = np.argpartition(self._used_at, len(new) - 1)[: len(new)]
        evicted = self._block_of_page[taken]
        self._page_of_block[evicted[evicted != NONE]] = NONE
        self._page_of_block[new], self._block_of_page[taken] = taken, new
        self._positions[taken] = NONE
        self._used_at[taken] = self._clock
