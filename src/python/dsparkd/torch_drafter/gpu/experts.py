"""A product with each row's own expert, which unpacks FP8 and FP4 as it reads them.

The rows are sorted by their experts. A program serves some outputs of one expert, and ends at once if no row chose it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsparkd.torch_drafter.gpu.common import MIN_DOT_SIDE, dot, narrow
from dsparkd.torch_drafter.matrices import Coding, Matrices

OUTPUT_LANES = 64
INPUT_LANES = 64


def project_by_choice(matrices: Matrices, inputs: Tensor, choices: Tensor) -> Tensor:
    count, outputs, _ = matrices.values.shape
    experts, order = choices.sort()
    starts = torch.searchsorted(experts, torch.arange(count + 1, device=choices.device))
    projected = inputs.new_empty(len(inputs), outputs)
    # Without a coding the kernel reads neither of its tensors.
    numbers, scales, block = matrices.coding or Coding(inputs, inputs, (1, 1))
    _project[(triton.cdiv(outputs, OUTPUT_LANES), count)](
        inputs.contiguous(),
        order,
        starts,
        matrices.values,
        numbers,
        scales,
        projected,
        INPUTS=inputs.shape[1],
        OUTPUTS=outputs,
        PER_BYTE=0 if matrices.coding is None else numbers.shape[1],
        BLOCK_ROWS=block[0],
        BLOCK_COLUMNS=block[1],
        EXPONENT_SCALES=scales.dtype == torch.uint8,
        ROW_LANES=MIN_DOT_SIDE,
        INPUT_LANES=INPUT_LANES,
        OUTPUT_LANES=OUTPUT_LANES,
    )
    return projected


@triton.jit
def _project(
    inputs: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    values: tl.tensor,
    numbers: tl.tensor,
    scales: tl.tensor,
    projected: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PER_BYTE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    EXPONENT_SCALES: tl.constexpr,
    ROW_LANES: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    OUTPUT_LANES: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    output = tl.program_id(0) * OUTPUT_LANES + tl.arange(0, OUTPUT_LANES)
    matrix_row = (expert * OUTPUTS + output)[:, None]
    scale_row = (expert * ((OUTPUTS + BLOCK_ROWS - 1) // BLOCK_ROWS) + output // BLOCK_ROWS)[:, None]
    row_scales = scales + scale_row * ((INPUTS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS)
    end = tl.load(starts + expert + 1)
    for first in range(tl.load(starts + expert), end, ROW_LANES):
        lane = first + tl.arange(0, ROW_LANES)
        row, is_row = tl.load(order + lane, lane < end, 0)[:, None], (lane < end)[:, None]
        sums = tl.zeros([ROW_LANES, OUTPUT_LANES], tl.float32)
        for first_column in range(0, INPUTS, INPUT_LANES):
            column = (first_column + tl.arange(0, INPUT_LANES))[None, :]
            live = (output < OUTPUTS)[:, None] & (column < INPUTS)
            if PER_BYTE == 0:
                weights = tl.load(values + matrix_row * INPUTS + column, live, 0.0)
            else:
                byte = tl.load(values + matrix_row * (INPUTS // PER_BYTE) + column // PER_BYTE, live, 0).to(tl.int32)
                scale = tl.load(row_scales + column // BLOCK_COLUMNS, live, 0)
                factor = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) if EXPONENT_SCALES else scale
                number = tl.load(numbers + byte * PER_BYTE + column % PER_BYTE)
                weights = narrow(number * factor, inputs.dtype.element_ty)
            sums = dot(
                tl.load(inputs + row * INPUTS + column, is_row & (column < INPUTS), 0.0), tl.trans(weights), sums
            )
        is_result = is_row & (output < OUTPUTS)[None, :]
        tl.store(projected + row * OUTPUTS + output[None, :], narrow(sums, projected.dtype.element_ty), is_result)
