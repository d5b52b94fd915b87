"""Attention that stores one vector a position, which is both key and value for all heads."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from dsparkd.torch_drafter.attention import KeysValues
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.kernels import Angles, Kernels
from dsparkd.torch_drafter.model import Attend


def rotate_tail(heads: Tensor, angles: Angles) -> Tensor:
    """Turns the last entries of each head, and pairs neighbours."""
    width = 2 * angles.cos.shape[-1]
    even, odd = heads[..., -width::2], heads[..., 1 - width :: 2]
    turned = torch.stack((even * angles.cos - odd * angles.sin, odd * angles.cos + even * angles.sin), dim=-1)
    return torch.cat((heads[..., :-width], turned.flatten(-2).to(heads.dtype)), dim=-1)


class LatentAttention(nn.Module):
    """MLA. Its matrices for keys and values are applied to the queries and the outputs, so no key is ever expanded."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        latent, self.heads = config.latent, config.num_attention_heads
        self.key_rank, self.plain_dim = latent.key_rank, config.head_dim - config.rotary_dim
        self.q_a_proj = nn.Linear(config.hidden_size, latent.query_rank, bias=False)
        self.q_a_layernorm = nn.RMSNorm(latent.query_rank, config.rms_norm_eps)
        self.q_b_proj = nn.Linear(latent.query_rank, self.heads * config.head_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(config.hidden_size, latent.key_rank + config.rotary_dim, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(latent.key_rank, config.rms_norm_eps)
        self.kv_b_proj = nn.Linear(latent.key_rank, self.heads * (self.plain_dim + latent.value_dim), bias=False)
        self.o_proj = nn.Linear(self.heads * latent.value_dim, config.hidden_size, bias=False)

    def keys_values(self, hidden: Tensor, angles: Angles, kernels: Kernels) -> KeysValues:
        joint = self.kv_a_proj_with_mqa(hidden)[..., None, :]
        joint = torch.cat((self.kv_a_layernorm(joint[..., : self.key_rank]), joint[..., self.key_rank :]), dim=-1)
        return KeysValues.shared(rotate_tail(joint, angles))

    def forward(self, hidden: Tensor, angles: Angles, attend: Attend, kernels: Kernels) -> Tensor:
        """Gives what `o_proj` takes."""
        to_keys, to_values = self.kv_b_proj.weight.view(self.heads, -1, self.key_rank).tensor_split([self.plain_dim], 1)
        queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))).unflatten(-1, (self.heads, -1))
        plain, turned = rotate_tail(queries, angles).tensor_split([self.plain_dim], dim=-1)
        queries = torch.cat((torch.einsum("brhd,hdc->brhc", plain, to_keys), turned), dim=-1)
        mixed = attend(queries, self.keys_values(hidden, angles, kernels))[..., : self.key_rank]
        return torch.einsum("brhc,hdc->brhd", mixed, to_values).flatten(2)


class SharedKeyAttention(nn.Module):
    """DeepSeek-V4's. The values are rotated along with the keys, so each output is turned back."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        latent, query_width = config.latent, config.num_attention_heads * config.head_dim
        self.config, self.groups = config, latent.output_groups
        self.wq_a = nn.Linear(config.hidden_size, latent.query_rank, bias=False)
        self.q_norm = nn.RMSNorm(latent.query_rank, config.rms_norm_eps)
        self.wq_b = nn.Linear(latent.query_rank, query_width, bias=False)
        self.wkv = nn.Linear(config.hidden_size, config.head_dim, bias=False)
        self.kv_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.attn_sink = nn.Buffer(torch.zeros(config.num_attention_heads))
        self.wo_a = nn.Linear(query_width // self.groups, self.groups * latent.output_rank, bias=False)
        self.wo_b = nn.Linear(self.groups * latent.output_rank, config.hidden_size, bias=False)

    def keys_values(self, hidden: Tensor, angles: Angles) -> KeysValues:
        return KeysValues.shared(rotate_tail(self.kv_norm(self.wkv(hidden))[..., None, :], angles))

    def forward(self, hidden: Tensor, angles: Angles, attend: Attend) -> Tensor:
        queries = self.wq_b(self.q_norm(self.wq_a(hidden))).unflatten(-1, (-1, self.config.head_dim))
        if self.config.head_norms:
            queries = rms_norm(queries, queries.shape[-1:], eps=self.config.rms_norm_eps)
        mixed = attend(rotate_tail(queries, angles), self.keys_values(hidden, angles))
        groups = rotate_tail(mixed, Angles(angles.cos, -angles.sin)).view(*hidden.shape[:2], self.groups, -1)
        narrowed = torch.einsum("brgd,gnd->brgn", groups, torch.unflatten(self.wo_a.weight, 0, (self.groups, -1)))
        output: Tensor = self.wo_b(narrowed.flatten(2))
        return output
