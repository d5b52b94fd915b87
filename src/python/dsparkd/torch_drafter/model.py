"""DeepSeek's DSpark network (arXiv 2607.05147), with no state of its own: serving and training share it.

Attributes carry the names of the checkpoint's tensors, so `state_dict()` is the file format.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from dsparkd.torch_drafter.config import Config


class KeysValues(NamedTuple):
    """What one layer attends to. Each is [..., positions, key/value heads, head_dim]."""

    keys: Tensor
    values: Tensor


class Rotation:
    """RoPE at the given positions, pairing entry i of a head with entry i + head_dim / 2."""

    def __init__(self, config: Config, positions: Tensor) -> None:
        # Angles stay in float32 whatever the weights are: bfloat16 cannot tell position 257 from 256.
        steps = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=positions.device)
        angles = positions[..., None, None].float() * (1.0 / config.rope_theta ** (steps / config.head_dim))
        self._cos, self._sin = angles.cos(), angles.sin()

    def __call__(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, dim=-1)
        turned = (low * self._cos - high * self._sin, high * self._cos + low * self._sin)
        return torch.cat(turned, dim=-1).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.head_shape = (-1, config.head_dim)
        self.q_proj = nn.Linear(config.hidden_size, query_width, config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_width, config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_width, config.attention_bias)
        self.o_proj = nn.Linear(query_width, config.hidden_size, config.attention_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def keys_values(self, hidden: Tensor, rotate: Rotation) -> KeysValues:
        keys = rotate(self.k_norm(self.k_proj(hidden).unflatten(-1, self.head_shape)))
        return KeysValues(keys, self.v_proj(hidden).unflatten(-1, self.head_shape))

    def forward(self, hidden: Tensor, rotate: Rotation, context: KeysValues, visible: Tensor) -> Tensor:
        queries = rotate(self.q_norm(self.q_proj(hidden).unflatten(-1, self.head_shape)))
        block = self.keys_values(hidden, rotate)
        mixed = scaled_dot_product_attention(
            queries.transpose(1, 2),
            torch.cat([context.keys, block.keys], dim=1).transpose(1, 2),
            torch.cat([context.values, block.values], dim=1).transpose(1, 2),
            attn_mask=visible[:, None],
            enable_gqa=True,
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)

    def forward(self, hidden: Tensor, rotate: Rotation, context: KeysValues, visible: Tensor) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotate, context, visible)
        output: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output


class MarkovHead(nn.Module):
    """A low-rank bias on the logits that makes each draft depend on the token before it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        rank = config.markov_rank
        self.kind = config.markov_head_type
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.vocab_size, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(config.hidden_size + rank, rank)
        if self.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + config.hidden_size, 3 * rank)

    def forward(self, hidden: Tensor, previous_tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The bias, and the next position's state. Only the rnn kind uses the state, which starts a block as zeros."""
        features = self.markov_w1(previous_tokens)
        if self.kind == "gated":
            features = features * self.gate_proj(torch.cat([hidden, features], dim=-1)).sigmoid()
        if self.kind == "rnn":
            keep, candidate, output = self.joint_proj(torch.cat([state, features, hidden], dim=-1)).chunk(3, dim=-1)
            state = torch.lerp(candidate.tanh(), state, keep.sigmoid())
            features = output.tanh()
        return self.markov_w2(features), state


class ConfidenceHead(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        markov_width = config.markov_rank if config.confidence_head_with_markov else 0
        self.proj = nn.Linear(config.hidden_size + markov_width, 1)


class Model(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.fc = nn.Linear(len(config.target_layer_ids) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None

    def context(self, rows: Tensor, positions: Tensor) -> list[KeysValues]:
        """Each layer's keys and values for the target's rows. No row looks at another, so requests can be mixed."""
        hidden = self.hidden_norm(self.fc(rows))
        rotate = Rotation(self.config, positions)
        return [layer.self_attn.keys_values(hidden, rotate) for layer in self.layers if isinstance(layer, Layer)]

    def block(self, anchor_tokens: Tensor, positions: Tensor, context: Iterable[KeysValues], visible: Tensor) -> Tensor:
        """The final hidden states [batch, anchors, block_size, hidden] of the blocks that start at the anchors.

        `anchor_tokens` is [batch, anchors] and `positions` [batch, anchors, block_size]. `visible` says what each block
        row attends to: [batch, block rows or 1, context positions + block rows].
        """
        tokens = torch.full_like(positions, self.config.mask_token_id)
        tokens[..., 0] = anchor_tokens
        hidden = self.embed_tokens(tokens.flatten(1))
        rotate = Rotation(self.config, positions.flatten(1))
        for layer, layer_context in zip(self.layers, context, strict=True):
            hidden = layer(hidden, rotate, layer_context, visible)
        output: Tensor = self.norm(hidden).unflatten(1, positions.shape[1:])
        return output

    def confidence(self, hidden: Tensor, previous_tokens: Tensor) -> Tensor:
        """The chance, in float32, that a draft is accepted if those before it were; 1 without a confidence head."""
        if self.confidence_head is None:
            return torch.ones_like(previous_tokens, dtype=torch.float32)
        if self.markov_head is not None and self.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, self.markov_head.markov_w1(previous_tokens)], dim=-1)
        return torch.sigmoid(self.confidence_head.proj(hidden).float().squeeze(-1))
