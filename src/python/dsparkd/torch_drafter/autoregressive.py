"""EAGLE-3 and MTP heads, with no state.

A step takes a state and the token that follows it, at the state's position. It gives what `lm_head` reads, and the next
state. Each of the target's rows makes a state too.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dsparkd.projection import Projection
from dsparkd.torch_drafter.attention import AttentionRule, KeysValues
from dsparkd.torch_drafter.cache import CacheShape
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.experts import Mixture
from dsparkd.torch_drafter.kernels import Angles, Kernels
from dsparkd.torch_drafter.latent import LatentAttention
from dsparkd.torch_drafter.model import Attend, Attention, Mlp, Rotation
from dsparkd.torch_drafter.network import Network, projection_of

# Beside this epsilon a mean square is lost in rounding, so a norm whose weight is its root changes nothing.
IDLE_NORM_EPSILON = 2.0**60


class StepLayer(nn.Module):
    def __init__(self, config: Config, input_width: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LatentAttention(config) if config.latent.key_rank else Attention(config, input_width)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mixture(config) if config.experts.total else Mlp(config, config.intermediate_size)

    def forward(self, residual: Tensor, inputs: Tensor, angles: Angles, attend: Attend, kernels: Kernels) -> Tensor:
        """`inputs` have been through `input_layernorm`."""
        hidden: Tensor = residual + self.self_attn.o_proj(self.self_attn(inputs, angles, attend, kernels))
        return hidden + self.mlp.output(self.post_attention_layernorm(hidden), kernels)


class Autoregressive(Network):
    """States are [batch, 1, hidden], and tokens and positions [batch, 1]."""

    def __init__(self, config: Config, first_width: int) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        widths = [first_width] + [config.hidden_size] * (config.num_hidden_layers - 1)
        self._layers = [StepLayer(config, width) for width in widths]
        self.layers = nn.ModuleList(self._layers)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)

    @property
    def cache_shape(self) -> CacheShape:
        config, rank = self.config, self.config.latent.key_rank
        head_dim = rank + config.rotary_dim if rank else config.head_dim
        return CacheShape(
            len(self.layers), config.num_key_value_heads, head_dim, self.dtype, rank > 0, config.hidden_size
        )

    @property
    def attention_rules(self) -> list[AttentionRule]:
        """A sliding window counts the newest row, which is among a step's own."""
        reaches = (window - 1 if window else None for window, _ in self.config.layers)
        return [AttentionRule(self.config.score_scale, reach, window_moves=False) for reach in reaches]

    def states(self, rows: Tensor) -> Tensor:
        return rows

    def step(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attends: Sequence[Attend], kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        """What `lm_head` reads, and the next states."""
        hidden, normed, _ = self._run(states, tokens, positions, attends, kernels)
        return normed, normed if self.config.feeds_back_normed else hidden

    def last_keys_values(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attends: Sequence[Attend], kernels: Kernels
    ) -> KeysValues:
        """Only the layers before the last have to run for them, and `attends` are theirs."""
        _, normed, angles = self._run(states, tokens, positions, attends, kernels)
        return self._layers[-1].self_attn.keys_values(normed, angles, kernels)

    def _run(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attends: Sequence[Attend], kernels: Kernels
    ) -> tuple[Tensor, Tensor, Angles]:
        """A layer for each of `attends`. Gives the residual, and the input of whatever comes next."""
        angles = Rotation(self.config, positions).angles
        hidden, normed = self._enter(states, self.embed_tokens(tokens), positions)
        norms = [*(layer.input_layernorm for layer in self._layers[1:]), self.norm]
        for layer, attend, next_norm in zip(self._layers, attends, norms, strict=False):
            hidden = layer(hidden, normed, angles, attend, kernels)
            normed = next_norm(hidden)
        return hidden, normed, angles

    @abstractmethod
    def _enter(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's residual and input."""


class Eagle3(Autoregressive):
    def __init__(self, config: Config) -> None:
        super().__init__(config, 2 * config.hidden_size)
        taps, hidden, kind = len(config.target_layer_ids), config.hidden_size, config.row_norm
        self.input_norm = nn.RMSNorm(taps * hidden, config.rms_norm_eps) if kind == "whole" else None
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, config.rms_norm_eps) for _ in range(taps) if kind == "each_tap")
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden, config.rms_norm_eps)

    def states(self, rows: Tensor) -> Tensor:
        if self.input_norm is not None:
            rows = self.input_norm(rows)
        if self.fc_norm:
            taps = rows.chunk(len(self.fc_norm), dim=-1)
            rows = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=-1)
        states: Tensor = self.fc(rows)
        return states

    def row_projection(self) -> Projection | None:
        """A projected row is a state, where the protocol's formula can give one."""
        ones = torch.ones(self.config.hidden_size)
        if self.config.row_norm == "none":
            return projection_of(self.fc.weight, ones * IDLE_NORM_EPSILON**0.5, IDLE_NORM_EPSILON)
        if self.input_norm is not None and self.config.norm_before_residual:
            # Only the state's direction is read, so the size of the row does not matter.
            return projection_of(self.fc.weight.float() * self.input_norm.weight, ones, self.config.rms_norm_eps)
        return None

    def _enter(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(states)
        inputs = torch.cat((self._layers[0].input_layernorm(embeddings), normed), dim=-1)
        return normed if self.config.norm_before_residual else states, inputs


class MtpHead(Autoregressive):
    def __init__(self, config: Config) -> None:
        super().__init__(config, config.hidden_size)
        self.enorm, self.hnorm = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def _enter(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self.config.blanks_first_token:
            embeddings = embeddings * (positions > 0)[..., None]
        hidden = self.eh_proj(torch.cat((self.enorm(embeddings), self.hnorm(states)), dim=-1))
        return hidden, self._layers[0].input_layernorm(hidden)
