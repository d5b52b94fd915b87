"""Kernels that read and write their rows once, where PyTorch's separate operations would do so several times."""

import triton
import triton.language as tl
from torch import Tensor, nn

from dsparkd.torch_drafter.gpu.common import as_rows, narrow
from dsparkd.torch_drafter.kernels import Angles

ELEMENTS_PER_PROGRAM = 2048
MAX_ACTIVATION_LANES = 512


def norm_and_rotate(heads: Tensor, norm: nn.RMSNorm, angles: Angles) -> Tensor:
    rows, rotated, half = as_rows(heads, 2), heads.new_empty(heads.shape), heads.shape[-1] // 2
    count, half_lanes = heads.shape[:-1].numel(), triton.next_power_of_2(half)
    heads_per_program = max(1, ELEMENTS_PER_PROGRAM // (2 * half_lanes))
    _norm_and_rotate[(triton.cdiv(count, heads_per_program),)](
        rows,
        norm.weight,
        angles.cos.contiguous(),
        angles.sin.contiguous(),
        rotated,
        count,
        rows.stride(0),
        norm.eps,
        HEADS_PER_ROW=heads.shape[-2],
        HALF=half,
        HALF_LANES=half_lanes,
        HEADS_PER_PROGRAM=heads_per_program,
    )
    return rotated


@triton.jit(do_not_specialize=["count"])
def _norm_and_rotate(
    heads: tl.tensor,
    weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    rotated: tl.tensor,
    count: tl.tensor,
    row_stride: tl.tensor,
    epsilon: tl.tensor,
    HEADS_PER_ROW: tl.constexpr,
    HALF: tl.constexpr,
    HALF_LANES: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
) -> None:
    head = (tl.program_id(0).to(tl.int64) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM))[:, None]
    lane = tl.arange(0, HALF_LANES)[None, :]
    live, row = (head < count) & (lane < HALF), head // HEADS_PER_ROW
    source, at = heads + row * row_stride + head % HEADS_PER_ROW * 2 * HALF + lane, head * 2 * HALF + lane
    low = tl.load(source, live, 0.0).to(tl.float32)
    high = tl.load(source + HALF, live, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + epsilon)[:, None]
    low *= scale * tl.load(weight + lane, lane < HALF, 0.0).to(tl.float32)
    high *= scale * tl.load(weight + HALF + lane, lane < HALF, 0.0).to(tl.float32)
    angle = row * HALF + lane
    cos, sin = tl.load(cosines + angle, live, 0.0), tl.load(sines + angle, live, 0.0)
    tl.store(rotated + at, narrow(low * cos - high * sin, rotated.dtype.element_ty), live)
    tl.store(rotated + at + HALF, narrow(high * cos + low * sin, rotated.dtype.element_ty), live)


def activate(gate: Tensor, up: Tensor, use_gelu: bool) -> Tensor:
    gates, ups, activated = as_rows(gate, 1), as_rows(up, 1), gate.new_empty(gate.shape)
    rows, width = gates.shape
    lanes = min(triton.next_power_of_2(width), MAX_ACTIVATION_LANES)
    rows_per_program = ELEMENTS_PER_PROGRAM // lanes
    _activate[(triton.cdiv(rows, rows_per_program), triton.cdiv(width, lanes))](
        gates,
        ups,
        activated,
        rows,
        gates.stride(0),
        ups.stride(0),
        GELU=use_gelu,
        WIDTH=width,
        LANES=lanes,
        ROWS_PER_PROGRAM=rows_per_program,
    )
    return activated


@triton.jit(do_not_specialize=["row_count"])
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    activated: tl.tensor,
    row_count: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS_PER_PROGRAM: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS_PER_PROGRAM + tl.arange(0, ROWS_PER_PROGRAM))[:, None]
    column = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    live = (row < row_count) & (column < WIDTH)
    gate = tl.load(gates + row * gate_stride + column, live, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, live, 0.0).to(tl.float32)
    # GELU's tanh form is a sigmoid too, since (1 + tanh z) / 2 = sigmoid(2 z). The factor is 2 sqrt(2 / pi).
    opening = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(
        activated + row * WIDTH + column, narrow(gate * tl.sigmoid(opening) * up, activated.dtype.element_ty), live
    )
