"""What attention over the paged cache means, and the plain PyTorch way to compute it.

A request brings some rows of queries, and keys and values of its *own* that are not in the cache. The queries stand for
the last of the own rows. A block has as many queries as own rows; a drafter that goes token by token has one query,
and the drafts so far as its own rows.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

PAGE_POSITIONS = 64
# No request owns it. It fills the unused columns of a page table.
BLANK_PAGE = 0
# Bounds the copy that plain attention makes, unless one request alone is longer.
MAX_GROUP_PAGES = 64


class KeysValues(NamedTuple):
    """What one layer attends to. Each is [..., positions, key/value heads, head_dim]."""

    keys: Tensor
    values: Tensor

    @classmethod
    def shared(cls, keys: Tensor) -> KeysValues:
        return cls(keys, keys)


class AttentionRule(NamedTuple):
    """How a layer scores keys, and which of them a query sees."""

    scale: float
    # Of the context, a query sees at most so many of the last positions.
    sliding_window: int | None = None
    # Whether own row k sees k positions fewer than that.
    window_moves: bool = True
    # Whether the own rows after a query's are hidden from it.
    causal: bool = False
    # For each head, one more score in the softmax, with no value.
    sinks: Tensor | None = None


class Group(NamedTuple):
    """Requests whose contexts have the same number of pages."""

    requests: Tensor
    # [requests, pages], oldest first.
    pages: Tensor
    # [requests, cells]: 1 for the newest position, 2 for the one before, and so on. 0 for a cell outside the range.
    ages: Tensor


@dataclass
class Contexts:
    """Where each request's cached positions, from `begins` up to `ends`, lie. Make a new one for each step.

    A row of `page_table` is a ring: position p is in cell p % PAGE_POSITIONS of the page in column
    p // PAGE_POSITIONS % columns.
    """

    begins: Tensor
    ends: Tensor
    page_table: Tensor

    @cached_property
    def groups(self) -> list[Group]:
        """This waits for the device, so a graph cannot hold it."""
        by_page_count = defaultdict(list)
        for request, (begin, end) in enumerate(zip(self.begins.tolist(), self.ends.tolist(), strict=True)):
            by_page_count[-(-end // PAGE_POSITIONS) - begin // PAGE_POSITIONS].append(request)
        return [
            self._group(members, page_count)
            for page_count, requests in by_page_count.items()
            for members in torch.split(self.ends.new_tensor(requests), max(1, MAX_GROUP_PAGES // max(1, page_count)))
        ]

    def _group(self, requests: Tensor, page_count: int) -> Group:
        begins, ends = self.begins[requests, None], self.ends[requests, None]
        cells = torch.arange(page_count * PAGE_POSITIONS, device=ends.device)
        positions = begins - begins % PAGE_POSITIONS + cells
        columns = positions[:, ::PAGE_POSITIONS] // PAGE_POSITIONS % self.page_table.shape[1]
        ages = (ends - positions).clamp(min=0) * (begins <= positions)
        return Group(requests, self.page_table[requests[:, None], columns], ages)


def attend(queries: Tensor, context: KeysValues, visible: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
    """`queries` is [batch, rows, heads, head_dim], like the result, and `visible` [batch, rows or 1, positions]."""
    rows, key_heads = queries.shape[1], context.keys.shape[2]
    # The query heads that share a key head become more rows. With `enable_gqa` and a mask, PyTorch would fall back on
    # a kernel that repeats the keys and stores every score.
    folded = torch.unflatten(queries, 2, (key_heads, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    mask = visible[:, None].expand(-1, queries.shape[2] // key_heads, rows, -1).flatten(1, 2)[:, None]
    keys, values = (part.transpose(1, 2) for part in context)
    if sinks is not None:
        # A key of zeros scores whatever the mask adds.
        keys, values = (pad(part, (0, 0, 0, 1)) for part in (keys, values))
        mask = pad(mask.to(queries.dtype).log(), (0, 1)).repeat(1, key_heads, 1, 1)
        mask[..., -1] = sinks.view(key_heads, -1).repeat_interleave(rows, dim=1)
    mixed = scaled_dot_product_attention(folded, keys, values, attn_mask=mask, scale=scale)
    return torch.unflatten(mixed, 2, (-1, rows)).permute(0, 3, 1, 2, 4).flatten(2, 3)


def attend_paged(
    queries: Tensor, own: KeysValues, cached: KeysValues, contexts: Contexts, rule: AttentionRule
) -> Tensor:
    """Copies each request's pages once. Groups have no padding, so a request costs what its own context does."""
    own_count = own.keys.shape[1]
    own_rows = torch.arange(own_count, device=queries.device)
    query_rows = own_rows[-queries.shape[1] :, None]
    sees_own = own_rows <= (query_rows if rule.causal else query_rows + own_count)
    mixed = torch.empty_like(queries)
    for requests, pages, ages in contexts.groups:
        sees_cached = (ages > 0)[:, None].expand(-1, len(query_rows), -1)
        if rule.sliding_window is not None:
            sees_cached = sees_cached & (ages[:, None] <= rule.sliding_window - query_rows * int(rule.window_moves))
        visible = torch.cat([sees_cached, sees_own.expand(len(requests), -1, -1)], dim=2)
        joined = (_gather(pool, pages, fresh[requests]) for pool, fresh in zip(cached, own, strict=True))
        mixed[requests] = attend(queries[requests], KeysValues(*joined), visible, rule.scale, rule.sinks)
    return mixed


def _gather(pool: Tensor, pages: Tensor, own: Tensor) -> Tensor:
    """The cells of `pages`, then `own`. Blank pages make room for it, which saves a second copy of the context."""
    cell_count, own_count = pages.shape[1] * PAGE_POSITIONS, own.shape[1]
    pages = pad(pages, (0, -(-own_count // PAGE_POSITIONS)), value=BLANK_PAGE)
    joined = pool.index_select(0, pages.flatten()).view(len(pages), -1, *own.shape[2:])[:, : cell_count + own_count]
    joined[:, cell_count:] = own
    return joined
