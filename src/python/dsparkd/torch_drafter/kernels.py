"""The operations that a device may have faster code for. Here they are in plain PyTorch, which defines them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, silu

from dsparkd.torch_drafter.attention import AttentionRule, Contexts, KeysValues, attend_paged
from dsparkd.torch_drafter.matrices import Matrices
from dsparkd.torch_drafter.picking import TILE_LOGITS, LowRankBias, Scores, Tiles, best_and_margin, with_bias


class Angles(NamedTuple):
    """RoPE's factors for some positions. Each is [..., 1, rotated pairs], in float32."""

    cos: Tensor
    sin: Tensor

    def rotate(self, heads: Tensor) -> Tensor:
        """Turns the first entries of each head, and pairs entry i with entry i + pairs."""
        pairs = self.cos.shape[-1]
        low, high, rest = heads.split_with_sizes([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
        turned = (low * self.cos - high * self.sin, high * self.cos + low * self.sin)
        return torch.cat((*turned, rest), dim=-1).to(heads.dtype)


class Kernels:
    name = "plain"

    def norm_and_rotate(self, heads: Tensor, norm: nn.RMSNorm, angles: Angles) -> Tensor:
        """For heads that are rotated whole."""
        return angles.rotate(norm(heads))

    def activate(self, gate: Tensor, up: Tensor, use_gelu: bool) -> Tensor:
        return (gelu(gate, approximate="tanh") if use_gelu else silu(gate)) * up

    def add_projection(self, residual: Tensor, projection: nn.Linear, inputs: Tensor) -> Tensor:
        """The sum may take the place of `residual`."""
        return torch.add(residual, projection(inputs))

    def project_by_choice(self, matrices: Matrices, inputs: Tensor, choices: Tensor) -> Tensor:
        return matrices.project(inputs, choices)

    def attend(
        self, queries: Tensor, own: KeysValues, cached: KeysValues, contexts: Contexts, rule: AttentionRule
    ) -> Tensor:
        """`queries` is [requests, rows, heads, head_dim], like the result. `cached` is one layer of all pages."""
        return attend_paged(queries, own, cached, contexts, rule)

    def score(self, logits: Tensor, bias: LowRankBias | None, want_tiles: bool) -> Scores:
        """`logits` is [requests, logits]."""
        logits = with_bias(logits, bias)
        if not want_tiles:
            return Scores(*best_and_margin(logits), None)
        padding = (0, -logits.shape[1] % TILE_LOGITS)
        tiles = pad(logits.bfloat16(), padding, value=-torch.inf).view(len(logits), -1, TILE_LOGITS)
        return Scores(*best_and_margin(logits), Tiles(tiles, tiles.amax(dim=2)))


PLAIN = Kernels()
