"""Attention that reads the paged cache in place.

A program serves one key head of one request, for all the query rows and heads that share it, so a key is fetched once.
It walks that request's own pages with a running softmax. When there are too few requests to fill the GPU, each context
is split between several programs, whose results are then merged by their shares of the softmax.

PyTorch 2.11 ships nothing that fits: its fused kernels take no page table, and FlexAttention needs `torch.compile`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsparkd.torch_drafter.attention import PAGE_POSITIONS, AttentionRule, Contexts, KeysValues
from dsparkd.torch_drafter.gpu.common import MIN_DOT_SIDE, as_rows, dot, dot_side, narrow

# About two for each multiprocessor of the largest GPUs.
PROGRAMS_TO_FILL_A_GPU = 256
MIN_PAGES_PER_SPLIT = 2
# Of queries, keys or values. A program holds several such tiles, and sm_89 has only 99 KiB of shared memory.
MAX_TILE_BYTES = 16 << 10
# Longer than any window.
NO_SLIDING_WINDOW = 1 << 30


def attend(queries: Tensor, own: KeysValues, cached: KeysValues, contexts: Contexts, rule: AttentionRule) -> Tensor:
    requests, rows, heads, head_dim = queries.shape
    own_rows, key_heads = own.keys.shape[1:3]
    queries_per_key, dim_lanes = rows * heads // key_heads, dot_side(head_dim)
    tile_rows = max(MIN_DOT_SIDE, min(PAGE_POSITIONS, MAX_TILE_BYTES // (dim_lanes * queries.itemsize)))
    query_lanes = min(dot_side(queries_per_key), tile_rows)
    programs = key_heads * triton.cdiv(queries_per_key, query_lanes)
    columns = contexts.page_table.shape[1]
    splits = max(1, min(PROGRAMS_TO_FILL_A_GPU // (requests * programs), columns // MIN_PAGES_PER_SPLIT))

    own_keys, own_values = as_rows(own.keys, 2), as_rows(own.values, 2)
    mixed = queries.new_empty((splits, *queries.shape))
    log_totals = queries.new_empty((splits, requests, rows, heads, 1), dtype=torch.float32)
    _attend[(programs, requests, splits)](
        queries.contiguous(),
        own_keys,
        own_values,
        cached.keys,
        cached.values,
        contexts.begins,
        contexts.ends,
        contexts.page_table,
        mixed,
        log_totals,
        own_keys.stride(0),
        own_values.stride(0),
        cached.keys.stride(0),
        contexts.begins.stride(0),
        contexts.ends.stride(0),
        contexts.page_table.stride(0),
        columns,
        own_rows,
        rule.scale,
        NO_SLIDING_WINDOW if rule.sliding_window is None else min(rule.sliding_window, NO_SLIDING_WINDOW),
        WINDOW_STEP=int(rule.window_moves),
        CAUSAL=rule.causal,
        ROWS=rows,
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        DIM=head_dim,
        DIM_LANES=dim_lanes,
        QUERY_LANES=query_lanes,
        TILE=tile_rows,
        OWN_TILE=MIN_DOT_SIDE,
        PAGE=PAGE_POSITIONS,
        # Even the smallest tile of MLA's keys is so large that there is no room to fetch ahead.
        num_stages=1 if tile_rows * dim_lanes * queries.itemsize > MAX_TILE_BYTES else 3,
    )
    if rule.sinks is not None:
        log_totals = torch.cat([log_totals, rule.sinks[:, None].expand(1, requests, rows, -1, -1)])
    elif splits == 1:
        return mixed[0]
    return (mixed * log_totals.softmax(dim=0)[:splits]).sum(dim=0).to(queries.dtype)


@triton.jit(do_not_specialize=["begins_stride", "ends_stride", "table_stride", "columns", "own_rows", "sliding_window"])
def _attend(
    all_queries: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    page_table: tl.tensor,
    all_mixed: tl.tensor,
    log_totals: tl.tensor,
    own_key_stride: tl.tensor,
    own_value_stride: tl.tensor,
    page_stride: tl.tensor,
    begins_stride: tl.tensor,
    ends_stride: tl.tensor,
    table_stride: tl.tensor,
    columns: tl.tensor,
    own_rows: tl.tensor,
    scale: tl.tensor,
    sliding_window: tl.tensor,
    WINDOW_STEP: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_LANES: tl.constexpr,
    QUERY_LANES: tl.constexpr,
    TILE: tl.constexpr,
    OWN_TILE: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    key_head, request, split = tl.program_id(0) % KEY_HEADS, tl.program_id(1), tl.program_id(2)
    lane = tl.program_id(0) // KEY_HEADS * QUERY_LANES + tl.arange(0, QUERY_LANES)
    dim = tl.arange(0, DIM_LANES)[None, :]
    is_query, is_dim = lane < ROWS * GROUP, dim < DIM
    query_at = ((request * ROWS + lane // GROUP) * KEY_HEADS + key_head) * GROUP + lane % GROUP
    queries = tl.load(all_queries + query_at[:, None] * DIM + dim, is_query[:, None] & is_dim, 0.0)
    own_row = (own_rows - ROWS + lane // GROUP)[:, None]

    # The highest score starts finite, so that a tile with nothing to see gives weights of zero and no NaN.
    highest = tl.full([QUERY_LANES], -1e30, tl.float32)
    total = tl.zeros([QUERY_LANES], tl.float32)
    mixed = tl.zeros([QUERY_LANES, DIM_LANES], tl.float32)

    # Cells count from the start of the first page that is seen, so they fit 32 bits whatever the positions are.
    end_position = tl.load(ends + request * ends_stride)
    begin_position = tl.maximum(tl.load(begins + request * begins_stride), end_position - sliding_window)
    first_column = (begin_position // PAGE % columns).to(tl.int32)
    begin = (begin_position % PAGE).to(tl.int32)
    end = begin + (end_position - begin_position).to(tl.int32)
    edge = end - sliding_window + own_row * WINDOW_STEP
    share = tl.cdiv(tl.cdiv(end, TILE), tl.num_programs(2)) * TILE
    for first in range(split * share, tl.minimum(end, (split + 1) * share), TILE):
        page = tl.load(page_table + request * table_stride + (first_column + first // PAGE) % columns)
        cell = first + tl.arange(0, TILE)
        is_live = (begin <= cell) & (cell < end)
        at = page * page_stride + (((cell % PAGE)[:, None] * KEY_HEADS + key_head) * DIM + dim)
        keys = tl.load(cached_keys + at, is_live[:, None] & is_dim, 0.0)
        values = tl.load(cached_values + at, is_live[:, None] & is_dim, 0.0)
        visible = is_live[None, :] & (edge <= cell[None, :])
        highest, total, mixed = _take_in(queries, keys, values, visible, scale, highest, total, mixed)

    for first in range(0, tl.where(split == 0, own_rows, 0), OWN_TILE):
        row = first + tl.arange(0, OWN_TILE)
        is_own = row < own_rows
        own_at, column = request * own_rows + row[:, None], key_head * DIM + dim
        own_key_tile = tl.load(own_keys + own_at * own_key_stride + column, is_own[:, None] & is_dim, 0.0)
        own_value_tile = tl.load(own_values + own_at * own_value_stride + column, is_own[:, None] & is_dim, 0.0)
        sees_own = is_own[None, :] & (row[None, :] <= (own_row if CAUSAL else own_rows))
        highest, total, mixed = _take_in(queries, own_key_tile, own_value_tile, sees_own, scale, highest, total, mixed)

    # A split that saw nothing has a total of zero, and its score of -1e30 gives it no share.
    total = tl.where(total == 0, 1.0, total)
    output_at = split * tl.num_programs(1) * ROWS * KEY_HEADS * GROUP + query_at
    output = narrow(mixed / total[:, None], all_mixed.dtype.element_ty)
    tl.store(all_mixed + output_at[:, None] * DIM + dim, output, is_query[:, None] & is_dim)
    tl.store(log_totals + output_at, highest + tl.log(total), is_query)


@triton.jit
def _take_in(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a tile to a running softmax, whose `total` and `mixed` are weighed by exp(score - highest)."""
    scores = dot(queries, tl.trans(keys), tl.zeros([queries.shape[0], keys.shape[0]], tl.float32))
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_highest = tl.maximum(highest, tl.max(scores, axis=1))
    fade, weights = tl.exp(highest - new_highest), tl.exp(scores - new_highest[:, None])
    mixed = dot(narrow(weights, values.dtype), values, mixed * fade[:, None])
    return new_highest, total * fade + tl.sum(weights, axis=1), mixed
