"""What the kernels share: their operands' layout, and arithmetic that is the same in Triton's interpreter."""

import triton
import triton.language as tl
from torch import Tensor

# `tl.dot` takes no side shorter than this.
MIN_DOT_SIDE = 16
# The interpreter keeps bfloat16 as integers, and its `tl.dot` silently multiplies those.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def as_rows(tensor: Tensor, row_dims: int) -> Tensor:
    """As [rows, the last `row_dims` dimensions], with no gap inside a row. A slice of columns is not copied."""
    rows = tensor.reshape(-1, tensor.shape[-row_dims:].numel())
    return rows if rows.stride(1) == 1 else rows.contiguous()


def dot_side(length: int) -> int:
    return max(MIN_DOT_SIDE, 1 << (length - 1).bit_length())


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums + left @ right`. Operands in float32 keep all their bits, which they would not by default."""
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest value of DTYPE, ties to even. The interpreter's own cast would truncate."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return values.to(DTYPE)
