"""Has vLLM compute cached blocks again whose rows the row cache has lost."""

from __future__ import annotations

from typing import Any, NamedTuple

# Recomputing may take this share of the tokens that the engine runs, and so many windows at once.
SHARE, SAVED_WINDOWS = 0.05, 8


class LostBlocks(NamedTuple):
    """Of the KV cache group that the row cache follows. `ids` is None if all have lost their rows."""

    group: int
    block_size: int
    window: int
    ids: list[int] | None


class Recomputer:
    def __init__(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager
        self._last: LostBlocks | None = None
        # What each such block held. Once it holds something else, it has been written again and has rows.
        self._lost_hashes: dict[int, object] = {}
        # Recomputed, and not yet made up for.
        self._owed_tokens = 0.0

    def note_step(self, tokens: int, lost: LostBlocks | None) -> None:
        self._owed_tokens = max(0.0, self._owed_tokens - SHARE * tokens)
        if lost is None:
            return
        self._last, pool = lost, self._manager.block_pool.blocks
        blocks = pool if lost.ids is None else (pool[index] for index in lost.ids if index < len(pool))
        self._lost_hashes.update((block.block_id, block.block_hash) for block in blocks if block.block_hash is not None)

    def uncache_lost_blocks(self, request: Any) -> None:
        """Those that the request would hit within its first window. It then computes and caches them again."""
        if self._last is None or not self._lost_hashes:
            return
        group, block_size, window, _ = self._last
        hit, hit_tokens, *_ = self._manager.get_computed_blocks(request)
        blocks = hit.blocks[group]
        in_window = range(max(0, request.num_tokens - window) // block_size, len(blocks))
        first = next((index for index in in_window if self._is_lost(blocks[index])), None)
        if first is None:
            return
        # A model with sliding or recurrent layers may have to go back much further than that block.
        cost = hit_tokens - self._manager.get_computed_blocks(request, first * block_size)[1]
        if self._owed_tokens + cost > SAVED_WINDOWS * max(window, block_size):
            return
        self._owed_tokens += cost
        lost = {block.block_id for block in blocks[first:] if self._is_lost(block)}
        self._manager.evict_blocks(lost)
        for block_id in lost:
            del self._lost_hashes[block_id]

    def _is_lost(self, block: Any) -> bool:
        return block.block_hash is not None and self._lost_hashes.get(block.block_id) == block.block_hash
