"""Linear layers that read the same input, as one matrix product."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class Stack:
    """The layers keep their own names, as files have them. Until `join`, each is a product of its own and can learn."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._layers = layers
        self._widths = [layer.out_features for layer in layers]
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None

    def join(self) -> None:
        """Each layer's weight becomes a view of the joint one, so this takes no more memory."""
        self._weight = torch.cat([layer.weight.detach() for layer in self._layers])
        if self._layers[0].bias is not None:
            self._bias = torch.cat([layer.bias.detach() for layer in self._layers])
        for layer, weight in zip(self._layers, self._weight.split_with_sizes(self._widths), strict=True):
            layer.weight = nn.Parameter(weight, requires_grad=False)

    def __call__(self, inputs: Tensor, first: int = 0) -> Sequence[Tensor]:
        """The outputs of the layers from `first` on."""
        if self._weight is None:
            return [layer(inputs) for layer in self._layers[first:]]
        start = sum(self._widths[:first])
        outputs = linear(inputs, self._weight[start:], None if self._bias is None else self._bias[start:])
        return outputs.split_with_sizes(self._widths[first:], dim=-1)
