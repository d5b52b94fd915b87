"""DeepSeek-V4's block drafter. A row is several residual streams, which each sublayer reads and writes a mix of."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from dsparkd.torch_drafter.attention import AttentionRule, KeysValues
from dsparkd.torch_drafter.cache import CacheShape
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.experts import Mixture
from dsparkd.torch_drafter.kernels import PLAIN, Angles, Kernels
from dsparkd.torch_drafter.latent import SharedKeyAttention
from dsparkd.torch_drafter.model import Attend, Model, Rotation


class Rows(NamedTuple):
    # [batch, rows, streams, hidden]
    streams: Tensor
    # [batch, rows, streams, 1]: the weights for reading them that the last sublayer made.
    reading: Tensor

    def read(self, reading: Tensor) -> Tensor:
        return (reading * self.streams).sum(dim=2).to(self.streams.dtype)


class Mixer(nn.Module):
    """Makes a row's weights from its streams. The first part is for reading them."""

    def __init__(self, config: Config, parts: list[int]) -> None:
        super().__init__()
        self.config, self.parts = config, parts
        self.weight = nn.Buffer(torch.zeros(sum(parts), config.streams.total * config.hidden_size))
        self.base = nn.Buffer(torch.zeros(sum(parts)))
        self.scale = nn.Buffer(torch.zeros(len(parts)))

    def forward(self, streams: Tensor) -> list[Tensor]:
        joined = streams.flatten(2).float()
        raw = linear(rms_norm(joined, joined.shape[-1:], eps=self.config.rms_norm_eps), self.weight)
        terms = zip(
            self.base.split_with_sizes(self.parts), self.scale, raw.split_with_sizes(self.parts, -1), strict=True
        )
        reading, *rest = (torch.addcmul(*each).view(*streams.shape[:3], -1) for each in terms)
        return [reading.sigmoid() + self.config.streams.epsilon, *rest]


class Stage(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.streams = config.streams
        count = self.streams.total
        self.hc_attn, self.hc_ffn = (Mixer(config, [count, count, count**2]) for _ in range(2))
        self.attn_norm, self.ffn_norm = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.attn = SharedKeyAttention(config)
        self.mlp = Mixture(config)

    def forward(self, rows: Rows, angles: Angles, attend: Attend, kernels: Kernels) -> Rows:
        for mixer, norm, sublayer in (
            (self.hc_attn, self.attn_norm, partial(self.attn, angles=angles, attend=attend)),
            (self.hc_ffn, self.ffn_norm, partial(self.mlp.output, kernels=kernels)),
        ):
            reading, writing, carrying = mixer(rows.streams)
            output = sublayer(norm(rows.read(rows.reading if self.streams.mixes_late else reading)))
            streams = 2 * writing.sigmoid() * output[:, :, None] + self._balanced(carrying).mT @ rows.streams.float()
            rows = Rows(streams.to(output.dtype), reading)
        return rows

    def _balanced(self, logits: Tensor) -> Tensor:
        """Sinkhorn's iteration, towards rows and columns that each sum to 1."""
        weights: Tensor = logits.softmax(dim=-1) + self.streams.epsilon
        for dim in [-2, *[-1, -2] * (self.streams.sinkhorn_rounds - 1)]:
            weights = weights / (weights.sum(dim=dim, keepdim=True) + self.streams.epsilon)
        return weights


class MultiStreamModel(Model):
    def __init__(self, config: Config) -> None:
        self.stages = [Stage(config) for _ in range(config.num_hidden_layers)]
        super().__init__(config, self.stages)
        streams = config.streams
        self.hc_head = None if streams.mixes_late else Mixer(config, [streams.total])

    @property
    def cache_shape(self) -> CacheShape:
        return super().cache_shape._replace(shares_keys=True)

    @property
    def attention_rules(self) -> list[AttentionRule]:
        rules = zip(super().attention_rules, self.stages, strict=True)
        return [rule._replace(sinks=stage.attn.attn_sink) for rule, stage in rules]

    def projected_context(self, hidden: Tensor, positions: Tensor, kernels: Kernels = PLAIN) -> list[KeysValues]:
        angles = Rotation(self.config, positions).angles
        return [stage.attn.keys_values(hidden, angles) for stage in self.stages]

    def run_layers(self, hidden: Tensor, angles: Angles, attends: Iterable[Attend], kernels: Kernels) -> Tensor:
        """Without the final norm, since the confidence head reads them so."""
        count = self.config.streams.total
        rows = Rows(hidden[:, :, None].expand(-1, -1, count, -1), torch.eye(count, 1, device=hidden.device))
        for stage, attend in zip(self.stages, attends, strict=True):
            rows = stage(rows, angles, attend, kernels)
        return rows.read(rows.reading if self.hc_head is None else self.hc_head(rows.streams)[0])

    def head_inputs(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self.norm(hidden)
        return normed
