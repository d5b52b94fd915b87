"""Matrices of one shape, such as a layer's experts, which may stay in the FP8 or FP4 that they were stored in."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
FP4_BLOCK = (1, 32)


class Coding(NamedTuple):
    """How bytes become weights."""

    # [256, numbers in a byte], in float32: what each byte stands for.
    numbers: Tensor
    # [matrices, blocks down, blocks across], in float32 or as the exponent bytes of float32.
    scales: Tensor
    # The rows and columns that share a scale. The last blocks may be short.
    block: tuple[int, int]

    @classmethod
    def fp8(cls, scales: Tensor, block: tuple[int, int]) -> Coding:
        numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        return cls(numbers[:, None].to(scales.device), scales, block)

    @classmethod
    def fp4(cls, scales: Tensor) -> Coding:
        """The low half of a byte comes first."""
        halves = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in FP4_MAGNITUDES])
        return cls(torch.cartesian_prod(halves, halves).flip(1).to(scales.device), scales, FP4_BLOCK)


class Matrices(NamedTuple):
    # [matrices, rows, columns], or with a coding the bytes of each row.
    values: Tensor
    coding: Coding | None = None

    def unpack(self, index: int, dtype: torch.dtype) -> Tensor:
        values = self.values[index]
        if self.coding is None:
            return values.to(dtype)
        numbers = self.coding.numbers.index_select(0, values.flatten().int()).view(len(values), -1)
        scales = self.coding.scales[index]
        if scales.dtype == torch.uint8:
            scales = (scales.int() << 23).view(torch.float32)
        for dim, length in enumerate(self.coding.block):
            scales = scales.repeat_interleave(min(length, numbers.shape[dim]), dim).narrow(dim, 0, numbers.shape[dim])
        return numbers.mul_(scales).to(dtype)

    def project(self, inputs: Tensor, choices: Tensor) -> Tensor:
        """Each row of `inputs` through the matrix of its choice. It reads no other, and waits for the device."""
        outputs = inputs.new_empty(len(inputs), self.values.shape[1])
        for index in set(choices.tolist()):
            chosen = choices == index
            outputs[chosen] = linear(inputs[chosen], self.unpack(index, inputs.dtype))
        return outputs
