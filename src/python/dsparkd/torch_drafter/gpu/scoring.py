"""One pass over a draft position's logits, which adds the low-rank bias and keeps the best two of each tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsparkd.torch_drafter.gpu.common import MIN_DOT_SIDE, dot, dot_side, narrow
from dsparkd.torch_drafter.picking import TILE_LOGITS, LowRankBias, Scores, Tiles, best_and_margin

MAX_REQUESTS_PER_PROGRAM = 64
MAX_RANK_STEP = 32


def score(logits: Tensor, bias: LowRankBias | None, want_tiles: bool) -> Scores:
    requests, logit_count = logits.shape
    tile_count = triton.cdiv(logit_count, TILE_LOGITS)
    best_two = logits.new_empty((requests, tile_count, 2), dtype=torch.float32)
    tile_best = logits.new_empty((requests, tile_count), dtype=torch.int32)
    rounded = logits.new_empty((requests, tile_count, TILE_LOGITS), dtype=torch.bfloat16) if want_tiles else None
    features, weight = (None, None) if bias is None else (part.contiguous() for part in bias)
    rank = 0 if weight is None else weight.shape[1]
    requests_per_program = MIN_DOT_SIDE if requests <= MIN_DOT_SIDE else MAX_REQUESTS_PER_PROGRAM
    # Programs that share a tile of the weight are neighbours, so that it comes from memory once.
    _score[(triton.cdiv(requests, requests_per_program), tile_count)](
        logits,
        features,
        weight,
        best_two,
        tile_best,
        rounded,
        requests,
        logits.stride(0),
        LOGIT_COUNT=logit_count,
        RANK=rank,
        RANK_STEP=min(dot_side(rank), MAX_RANK_STEP),
        REQUESTS=requests_per_program,
        TILE=TILE_LOGITS,
    )
    place, margin = best_and_margin(best_two.flatten(1))
    best = tile_best.gather(1, place[:, None] // 2)[:, 0]
    return Scores(best, margin, None if rounded is None else Tiles(rounded, best_two[:, :, 0].bfloat16()))


@triton.jit(do_not_specialize=["request_count"])
def _score(
    base_logits: tl.tensor,
    features: tl.tensor,
    weight: tl.tensor,
    best_two: tl.tensor,
    tile_best: tl.tensor,
    rounded: tl.tensor,
    request_count: tl.tensor,
    request_stride: tl.tensor,
    LOGIT_COUNT: tl.constexpr,
    RANK: tl.constexpr,
    RANK_STEP: tl.constexpr,
    REQUESTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64) * REQUESTS + tl.arange(0, REQUESTS)
    index = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    is_request, is_logit = request < request_count, index < LOGIT_COUNT
    logits = tl.load(base_logits + request[:, None] * request_stride + index, is_request[:, None] & is_logit, 0.0)
    logits = logits.to(tl.float32)
    if RANK > 0:
        for first in range(0, RANK, RANK_STEP):
            lane = first + tl.arange(0, RANK_STEP)
            has_feature = is_request[:, None] & (lane[None, :] < RANK)
            left = tl.load(features + request[:, None] * RANK + lane[None, :], has_feature, 0.0)
            right = tl.load(weight + index * RANK + lane[:, None], is_logit & (lane[:, None] < RANK), 0.0)
            logits = dot(left, right, logits)

    # `tl.max` would pass over a NaN. As +inf it wins, and makes the margin show the fault.
    logits = tl.where(is_logit, tl.where(logits == logits, logits, float("inf")), float("-inf"))
    highest = tl.max(logits, axis=1)
    best = tl.min(tl.where(logits == highest[:, None], index, LOGIT_COUNT), axis=1)
    second = tl.max(tl.where(index == best[:, None], float("-inf"), logits), axis=1)
    tile = request * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_two + 2 * tile, highest, is_request)
    tl.store(best_two + 2 * tile + 1, second, is_request)
    tl.store(tile_best + tile, best, is_request)
    if rounded is not None:
        tl.store(
            rounded + tile[:, None] * TILE + tl.arange(0, TILE)[None, :],
            narrow(logits, tl.bfloat16),
            is_request[:, None],
        )
