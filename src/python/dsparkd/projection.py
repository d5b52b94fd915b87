"""A drafter's first step, which an engine can do itself in order to send fewer bytes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsparkd._results import checked


class Projection:
    """Shrinks a row x to one vector: y = matrix @ x, and then norm * y / sqrt(mean(y ** 2) + epsilon).

    `matrix` is [hidden, hidden * taps], as the bits of bfloat16. `norm` is [hidden].
    """

    def __init__(self, matrix: NDArray[np.uint16], norm: NDArray[np.float32], epsilon: float) -> None:
        self.norm = np.ascontiguousarray(checked("norm", norm, (len(norm),), np.float32))
        self.matrix = np.ascontiguousarray(checked("matrix", matrix, (len(norm), matrix.shape[-1]), np.uint16))
        self.epsilon = float(epsilon)
        # The matrix and the norm as they are multiplied: by PyTorch's device, or under None for NumPy.
        self._operands: dict[Any, tuple[Any, Any]] = {}

    def __call__(self, rows: Any) -> Any:
        """Takes whole rows in bfloat16 or as its bits, and gives the same kind of array, on the same device."""
        return self._of_array(rows) if isinstance(rows, np.ndarray) else self._of_tensor(rows)

    def _of_tensor(self, rows: Any) -> Any:
        torch = sys.modules["torch"]
        if rows.device not in self._operands:
            # Few CPUs multiply bfloat16 quickly.
            dtype = torch.float32 if rows.device.type == "cpu" else torch.bfloat16
            matrix = torch.tensor(self.matrix.view(np.int16), device=rows.device).view(torch.bfloat16).to(dtype)
            self._operands[rows.device] = matrix, torch.tensor(self.norm, device=rows.device)
        matrix, norm = self._operands[rows.device]
        values = rows.detach().flatten(1).contiguous().view(torch.bfloat16).to(matrix.dtype)
        shrunk = torch.nn.functional.linear(values, matrix).float()
        return torch.nn.functional.rms_norm(shrunk, norm.shape, norm, self.epsilon).to(torch.bfloat16)

    def _of_array(self, rows: NDArray[Any]) -> NDArray[np.uint16]:
        if None not in self._operands:
            self._operands[None] = _widened(self.matrix), self.norm
        matrix, norm = self._operands[None]
        bits = np.ascontiguousarray(rows).view(np.uint16).reshape(len(rows), matrix.shape[1])
        with np.errstate(all="ignore"):  # The worker fails a request whose rows are not finite.
            shrunk = _widened(bits) @ matrix.T
            return _rounded(norm * shrunk / np.sqrt(np.mean(shrunk**2, axis=1, keepdims=True) + self.epsilon))


def _widened(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _rounded(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """To the nearest bfloat16, ties to even."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
