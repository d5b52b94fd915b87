"""DeepSeek's DSpark network (arXiv 2607.05147) and its relatives, with no state: serving and training share it.

Attributes carry the names that the reader gives the tensors. For DeepSeek's own, `state_dict()` is the file format.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, rms_norm, scaled_dot_product_attention, silu

from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.heads import ConfidenceHead, MarkovHead, Selector


class KeysValues(NamedTuple):
    """What one layer attends to. Each is [..., positions, key/value heads, head_dim]."""

    keys: Tensor
    values: Tensor


@cache
def _frequencies(config: Config, device: torch.device) -> Tensor:
    """Made once, since a CUDA graph cannot hold an upload."""
    steps = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu")
    plain: Tensor = 1.0 / config.rope_theta ** (steps / config.head_dim)
    return (plain * plain.new_tensor(config.rope_scales or 1)).to(device)


class Rotation:
    """RoPE at the given positions, pairing entry i of a head with entry i + head_dim / 2."""

    def __init__(self, config: Config, positions: Tensor) -> None:
        # Angles stay in float32 whatever the weights are: bfloat16 cannot tell position 257 from 256.
        angles = positions[..., None, None].float() * _frequencies(config, positions.device)
        self._cos, self._sin = (config.rope_amplitude * part for part in (angles.cos(), angles.sin()))

    def __call__(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, dim=-1)
        turned = (low * self._cos - high * self._sin, high * self._cos + low * self._sin)
        return torch.cat(turned, dim=-1).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.config = config
        self.head_shape = (-1, config.head_dim)
        self.q_proj = nn.Linear(config.hidden_size, query_width, config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_width, config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_width, config.attention_bias)
        self.o_proj = nn.Linear(query_width, config.hidden_size, config.attention_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def keys_values(self, hidden: Tensor, rotate: Rotation) -> KeysValues:
        keys = rotate(self.k_norm(self.k_proj(hidden).unflatten(-1, self.head_shape)))
        values = self.v_proj(hidden).unflatten(-1, self.head_shape)
        if self.config.value_norm:
            values = rms_norm(values, values.shape[-1:], eps=self.k_norm.eps)
        return KeysValues(keys, values)

    def forward(self, hidden: Tensor, rotate: Rotation, context: KeysValues, visible: Tensor) -> Tensor:
        queries = rotate(self.q_norm(self.q_proj(hidden).unflatten(-1, self.head_shape)))
        block = self.keys_values(hidden, rotate)
        mixed = scaled_dot_product_attention(
            queries.transpose(1, 2),
            torch.cat([context.keys, block.keys], dim=1).transpose(1, 2),
            torch.cat([context.values, block.values], dim=1).transpose(1, 2),
            attn_mask=visible[:, None],
            scale=self.config.score_scale,
            enable_gqa=True,
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gelu = config.gelu
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate = self.gate_proj(hidden)
        gate = gelu(gate, approximate="tanh") if self.gelu else silu(gate)
        output: Tensor = self.down_proj(gate * self.up_proj(hidden))
        return output


class Convolutions(nn.Module):
    """DFlash 2's pair, before and after attention or the MLP. Each mixes a row with those before it in its block."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        length, self.group, self.block_size = config.conv_length, config.conv_group, config.block_size
        self.base_kernel = nn.Parameter(torch.zeros(2, length, config.hidden_size))
        self.kernel_projection = nn.Linear(config.hidden_size, self.base_kernel.numel() // self.group, bias=False)

    def forward(self, hidden: Tensor, inner: Callable[[Tensor], Tensor]) -> Tensor:
        additions = self.kernel_projection(hidden).unflatten(-1, (*self.base_kernel.shape[:2], -1, 1))
        before, after = (torch.unflatten(self.base_kernel, -1, (-1, self.group)) + additions).flatten(-2).unbind(dim=2)
        return self._convolve(inner(self._convolve(hidden, before)), after)

    def _convolve(self, hidden: Tensor, kernels: Tensor) -> Tensor:
        blocks, mixed = torch.unflatten(hidden, 1, (-1, self.block_size)), torch.zeros_like(hidden)
        for back, kernel in enumerate(kernels.unbind(dim=2)):
            mixed = mixed + kernel * pad(blocks, (0, 0, back, 0))[:, :, : self.block_size].flatten(1, 2)
        return mixed


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)
        convolves, norms = config.conv_length > 0, config.output_norms
        self.attention_conv, self.mlp_conv = (Convolutions(config) if convolves else None for _ in range(2))
        self.attention_output_norm, self.mlp_output_norm = (
            nn.RMSNorm(config.hidden_size, config.rms_norm_eps) if norms else nn.Identity() for _ in range(2)
        )
        self.layer_scalar = nn.Parameter(torch.ones(1)) if norms else None

    def forward(self, hidden: Tensor, rotate: Rotation, context: KeysValues, visible: Tensor) -> Tensor:
        def branch(inner: Callable[[Tensor], Tensor], conv: Convolutions | None, normalized: Tensor) -> Tensor:
            return inner(normalized) if conv is None else conv(normalized, inner)

        attend = partial(self.self_attn, rotate=rotate, context=context, visible=visible)
        hidden = hidden + self.attention_output_norm(branch(attend, self.attention_conv, self.input_layernorm(hidden)))
        hidden = hidden + self.mlp_output_norm(branch(self.mlp, self.mlp_conv, self.post_attention_layernorm(hidden)))
        output: Tensor = hidden if self.layer_scalar is None else hidden * self.layer_scalar
        return output


class Model(nn.Module):
    # The token that each logit stands for, in ascending order. None if that is its index.
    draft_tokens: Tensor | None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.fc = nn.Linear(len(config.target_layer_ids) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        reduced = config.draft_vocab_size < config.vocab_size
        self.register_buffer("draft_tokens", torch.arange(config.draft_vocab_size) if reduced else None)
        self.candidate_selector = Selector(config) if config.selector_rank else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None

    def context(self, rows: Tensor, positions: Tensor) -> list[KeysValues]:
        """Each layer's keys and values for the target's rows. No row looks at another, so requests can be mixed."""
        return self.projected_context(self.hidden_norm(self.fc(rows)), positions)

    def projected_context(self, hidden: Tensor, positions: Tensor) -> list[KeysValues]:
        """The same for rows that have been through `fc` and `hidden_norm`."""
        rotate = Rotation(self.config, positions)
        return [layer.self_attn.keys_values(hidden, rotate) for layer in self.layers if isinstance(layer, Layer)]

    def block(
        self,
        anchor_tokens: Tensor,
        positions: Tensor,
        context: Iterable[KeysValues],
        visible: Tensor | Sequence[Tensor],
    ) -> Tensor:
        """The final hidden states [batch, anchors, block_size, hidden] of the blocks that start at the anchors.

        `anchor_tokens` is [batch, anchors] and `positions` [batch, anchors, block_size]. `visible` says what each block
        row attends to: [batch, block rows or 1, context positions + block rows], for all layers or for each.
        """
        tokens = torch.full_like(positions, self.config.mask_token_id)
        tokens[..., 0] = anchor_tokens
        hidden = self.embed_tokens(tokens.flatten(1)) * self.config.embedding_scale
        rotate = Rotation(self.config, positions.flatten(1))
        masks = [visible] * len(self.layers) if isinstance(visible, Tensor) else visible
        for layer, layer_context, mask in zip(self.layers, context, masks, strict=True):
            hidden = layer(hidden, rotate, layer_context, mask)
        output: Tensor = self.norm(hidden).unflatten(1, positions.shape[1:])
        return output

    def base_logits(self, hidden: Tensor) -> Tensor:
        """Before the Markov head or the selector."""
        config = self.config
        logits: Tensor = self.lm_head(hidden)
        if config.logit_scale != 1:
            logits = logits.float() * config.logit_scale
        return config.logit_cap * torch.tanh(logits.float() / config.logit_cap) if config.logit_cap else logits

    def confidence(self, hidden: Tensor, previous_tokens: Tensor) -> Tensor:
        """The chance, in float32, that a draft is accepted if those before it were; 1 without a confidence head."""
        if self.confidence_head is None:
            return torch.ones_like(previous_tokens, dtype=torch.float32)
        if self.markov_head is not None and self.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, self.markov_head.markov_w1(previous_tokens)], dim=-1)
        return torch.sigmoid(self.confidence_head.proj(hidden).float().squeeze(-1))
