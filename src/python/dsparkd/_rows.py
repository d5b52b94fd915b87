"""Rows as callers give them, NumPy arrays or PyTorch tensors, and their way to the CPU's memory."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsparkd._core import UsageError

# Not float16, which has the right size and the wrong bits.
ROW_DTYPES = ("bfloat16", "uint16", "int16", "uint8")
MAX_STAGING_BYTES = 256 << 20


def is_on_device(rows: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(rows, torch.Tensor) and rows.device.type != "cpu"


def _is_tensor(rows: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(rows, torch.Tensor)


def checked_row_bytes(rows: Any, *allowed: int) -> int:
    if not isinstance(rows, np.ndarray) and not _is_tensor(rows):
        raise UsageError(f"the rows are a {type(rows).__name__}; give a NumPy array or a PyTorch tensor")
    if str(rows.dtype).removeprefix("torch.") not in ROW_DTYPES:
        raise UsageError(f"the rows are {rows.dtype}; give bfloat16, or its bits as uint16, int16 or uint8")
    row_bytes: int = math.prod(rows.shape[1:]) * rows.itemsize
    if rows.ndim < 2 or row_bytes not in allowed:
        raise UsageError(f"the rows have the shape {tuple(rows.shape)}; give [n, ...] with {allowed[0]} bytes to a row")
    return row_bytes


def bytes_of(rows: Any, row_bytes: int) -> NDArray[np.uint8]:
    """[rows, row_bytes], with no copy if they are contiguous in the CPU's memory."""
    if _is_tensor(rows):
        rows = rows.detach().cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
    return np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), row_bytes)


class Staging:
    """Pinned memory that tensors come through from a device. It grows with them, up to `MAX_STAGING_BYTES`."""

    def __init__(self) -> None:
        self._buffer: Any = None

    def to_host(self, tensor: Any, wait: bool = True) -> NDArray[np.uint8]:
        """One copy. Gives the tensor's bytes, which are valid until the next call."""
        torch = sys.modules["torch"]
        source = tensor.detach().contiguous().view(torch.uint8).view(-1)
        if self._buffer is None or len(self._buffer) < len(source):
            self._buffer = None  # So that the old and the new are not pinned at once.
            capacity = max(len(source), min(2 * len(source), MAX_STAGING_BYTES))
            self._buffer = torch.empty(capacity, dtype=torch.uint8, pin_memory=source.is_cuda)
        staged: NDArray[np.uint8] = self._buffer[: len(source)].copy_(source, non_blocking=not wait).numpy()
        return staged
