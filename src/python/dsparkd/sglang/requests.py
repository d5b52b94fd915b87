"""Keeps the core's requests in step with SGLang's, whose scheduler tells of no arrival, retraction or abort.

A request's number is its row in SGLang's table of KV places, and a KV block is a single token.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_memory, get_parallel

from dsparkd.plugin import log
from dsparkd.plugin.drafting import Drafting

LOADING_CACHES = (
    *("enable_hierarchical_cache", "enable_unified_cache_external_linker"),
    *("enable_lmcache", "enable_flexkv", "radix_cache_backend"),
)


def can_cache_rows(model: Any) -> bool:
    """The row cache must see every write to a KV place, and a request must keep all of its places."""
    if any(getattr(get_memory(), name, None) for name in LOADING_CACHES):
        obstacle = "this radix cache can load KV without its rows"
    elif get_parallel().dcp_enabled:
        obstacle = "decode context parallelism spreads the KV over ranks"
    elif model.is_hybrid_swa and not model.full_attention_layer_ids:
        obstacle = "this model has no layer with full attention"
    else:
        return True
    log.warning("dsparkd: %s, so prefix hits get short windows", obstacle)
    return False


@dataclass(slots=True)
class Known:
    request: Any
    retractions: int
    prefill_tokens: int
    # The length of the prefix whose places the core was last told.
    placed_tokens: int = 0


class Requests:
    def __init__(self, drafting: Drafting, kv_places: torch.Tensor | None) -> None:
        """`kv_places` is SGLang's table, if there is a row cache."""
        self._drafting, self._kv_places = drafting, kv_places
        self._known: dict[int, Known] = {}
        self._tell_places: Callable[[], None] | None = None

    def before_launch(self, batch: Any) -> None:
        numbers = batch.req_pool_indices_cpu.tolist()
        # With overlap, a request that has ended can still be in the step.
        for number in self._known.keys() - numbers:
            if self._has_left(number):
                self._remove(number)
        # After each chunk of a prefill, the radix cache may swap the request's places for those of an equal prefix.
        is_prefill = batch.forward_mode.is_extend()
        prefixes = batch.prefix_lens if is_prefill else [request.kv.cache_protected_len for request in batch.reqs]
        changed: dict[int, int] = {}
        for number, request, prefix in zip(numbers, batch.reqs, prefixes, strict=True):
            last = self._known.get(number)
            if last is None or last.request is not request or last.retractions != request.retraction_count:
                last = self._known[number] = Known(request, request.retraction_count, request.seqlen)
                tokens = request.full_untruncated_fill_ids[: request.seqlen]
                self._drafting.change(partial(self._drafting.core.add_request, number, request.seqlen, tokens=tokens))
            if prefix != last.placed_tokens:
                last.placed_tokens = changed[number] = prefix
        if changed and self._kv_places is not None:
            self._fetch_places(self._kv_places, changed)

    def after_finish(self) -> None:
        """After the last request, no step may come to do the work that is left."""
        if all(map(self._has_left, self._known)):
            for number in list(self._known):
                self._remove(number)
            self._drafting.idle()

    def _has_left(self, number: int) -> bool:
        request = self._known[number].request
        return bool(request.finished() or request.kv.req_pool_idx != number)

    def _remove(self, number: int) -> None:
        del self._known[number]
        self._drafting.change(partial(self._drafting.core.remove_request, number))

    def _fetch_places(self, table: torch.Tensor, lengths: dict[int, int]) -> None:
        places = torch.cat([table[number, :length] for number, length in lengths.items()]).to("cpu", non_blocking=True)
        copied = torch.get_device_module(table.device).Event()
        copied.record()

        def tell() -> None:
            copied.synchronize()
            for number, blocks in zip(lengths, np.split(places.numpy(), np.cumsum([*lengths.values()])), strict=False):
                self._drafting.core.set_kv_blocks(number, blocks)

        self._tell_places = tell

    def after_launch(self) -> None:
        """The places were copied ahead of the step, so the device is busy during any wait for them."""
        if self._tell_places:
            self._drafting.change(self._tell_places)
            self._tell_places = None

    def prefill_tokens(self, number: int) -> int:
        return self._known[number].prefill_tokens
