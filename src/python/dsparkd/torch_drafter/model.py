"""DeepSeek's DSpark network (arXiv 2607.05147) and its relatives, with no state: serving and training share it.

For DeepSeek's own, `state_dict()` is the file format.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

from dsparkd.projection import Projection
from dsparkd.torch_drafter.attention import AttentionRule, KeysValues, attend
from dsparkd.torch_drafter.cache import CacheShape
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.heads import ConfidenceHead, MarkovHead, Selector
from dsparkd.torch_drafter.kernels import PLAIN, Angles, Kernels
from dsparkd.torch_drafter.network import Network, projection_of
from dsparkd.torch_drafter.stack import Stack

# One layer's attention over its context: from the block's queries, keys and values to the mixed values.
Attend = Callable[[Tensor, KeysValues], Tensor]


@cache
def _frequencies(config: Config, device: torch.device) -> Tensor:
    """Made once, since a CUDA graph cannot hold an upload."""
    steps = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32, device="cpu")
    plain: Tensor = 1.0 / config.rope_theta ** (steps / config.rotary_dim)
    return (plain * plain.new_tensor(config.rope_scales or 1)).to(device)


class Rotation:
    """RoPE at the given positions."""

    def __init__(self, config: Config, positions: Tensor) -> None:
        # Angles stay in float32 whatever the weights are: bfloat16 cannot tell position 257 from 256.
        angles = positions[..., None, None].float() * _frequencies(config, positions.device)
        self.angles = Angles(*(config.rope_amplitude * part for part in (angles.cos(), angles.sin())))

    def __call__(self, heads: Tensor) -> Tensor:
        return self.angles.rotate(heads)


class Attention(nn.Module):
    def __init__(self, config: Config, input_width: int) -> None:
        super().__init__()
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.config = config
        self.head_shape = (-1, config.head_dim)
        self.q_proj = nn.Linear(input_width, (1 + config.gates_attention) * query_width, config.attention_bias)
        self.k_proj = nn.Linear(input_width, key_width, config.attention_bias)
        self.v_proj = nn.Linear(input_width, key_width, config.attention_bias)
        self.o_proj = nn.Linear(query_width, config.hidden_size, config.output_bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(config.head_dim, config.rms_norm_eps) if config.head_norms else nn.Identity() for _ in range(2)
        )
        self.stack = Stack(self.q_proj, self.k_proj, self.v_proj)

    def keys_values(self, hidden: Tensor, angles: Angles, kernels: Kernels) -> KeysValues:
        return self._finish(self.stack(hidden, first=1), angles, kernels)

    def forward(self, hidden: Tensor, angles: Angles, attend: Attend, kernels: Kernels) -> Tensor:
        """Gives what `o_proj` takes."""
        queries, *keys_values = self.stack(hidden)
        queries, gates = torch.unflatten(queries, -1, self.head_shape), None
        if self.config.gates_attention:
            queries, gates = queries[:, :, 0::2], queries[:, :, 1::2]
        mixed = attend(self._turn(queries, self.q_norm, angles, kernels), self._finish(keys_values, angles, kernels))
        return (mixed if gates is None else mixed * gates.sigmoid()).flatten(2)

    def _finish(self, projected: Iterable[Tensor], angles: Angles, kernels: Kernels) -> KeysValues:
        keys, values = (torch.unflatten(part, -1, self.head_shape) for part in projected)
        if self.config.value_norm:
            values = rms_norm(values, values.shape[-1:], eps=self.config.rms_norm_eps)
        return KeysValues(self._turn(keys, self.k_norm, angles, kernels), values)

    def _turn(self, heads: Tensor, norm: nn.Module, angles: Angles, kernels: Kernels) -> Tensor:
        if isinstance(norm, nn.RMSNorm) and self.config.rotary_dim == self.config.head_dim:
            return kernels.norm_and_rotate(heads, norm, angles)
        return angles.rotate(norm(heads))


class Mlp(nn.Module):
    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.gelu, self.limit = config.gelu, config.experts.limit
        self.gate_proj = nn.Linear(config.hidden_size, width, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, width, bias=False)
        self.down_proj = nn.Linear(width, config.hidden_size, bias=False)
        self.stack = Stack(self.gate_proj, self.up_proj)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        """Gives what `down_proj` takes."""
        gate, up = self.stack(hidden)
        return self.activate(gate, up, kernels)

    def activate(self, gate: Tensor, up: Tensor, kernels: Kernels) -> Tensor:
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return kernels.activate(gate, up, self.gelu)

    def output(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        output: Tensor = self.down_proj(self(hidden, kernels))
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
        self.self_attn = Attention(config, config.hidden_size)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config, config.intermediate_size)
        convolves, norms = config.conv_length > 0, config.output_norms
        self.attention_conv, self.mlp_conv = (Convolutions(config) if convolves else None for _ in range(2))
        self.attention_output_norm, self.mlp_output_norm = (
            nn.RMSNorm(config.hidden_size, config.rms_norm_eps) if norms else None for _ in range(2)
        )
        self.layer_scalar = nn.Parameter(torch.ones(1)) if norms else None

    def forward(self, hidden: Tensor, angles: Angles, attend: Attend, kernels: Kernels) -> Tensor:
        def add_branch(
            residual: Tensor,
            input_norm: nn.RMSNorm,
            inner: Callable[[Tensor], Tensor],
            projection: nn.Linear,
            conv: Convolutions | None,
            output_norm: nn.RMSNorm | None,
        ) -> Tensor:
            inputs = input_norm(residual)
            if conv is None and output_norm is None:
                return kernels.add_projection(residual, projection, inner(inputs))
            branch = projection(inner(inputs)) if conv is None else conv(inputs, lambda rows: projection(inner(rows)))
            return torch.add(residual, branch if output_norm is None else output_norm(branch))

        attn, mlp = (
            partial(self.self_attn, angles=angles, attend=attend, kernels=kernels),
            partial(self.mlp, kernels=kernels),
        )
        hidden = add_branch(
            hidden, self.input_layernorm, attn, self.self_attn.o_proj, self.attention_conv, self.attention_output_norm
        )
        hidden = add_branch(
            hidden, self.post_attention_layernorm, mlp, self.mlp.down_proj, self.mlp_conv, self.mlp_output_norm
        )
        output: Tensor = hidden if self.layer_scalar is None else hidden * self.layer_scalar
        return output


class Model(Network):
    def __init__(self, config: Config, layers: Iterable[nn.Module] | None = None) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.fc = nn.Linear(len(config.target_layer_ids) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(layers or (Layer(config) for _ in range(config.num_hidden_layers)))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.candidate_selector = Selector(config) if config.selector_rank else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None

    @property
    def cache_shape(self) -> CacheShape:
        config = self.config
        return CacheShape(config.num_hidden_layers, config.num_key_value_heads, config.head_dim, self.dtype)

    @property
    def attention_rules(self) -> list[AttentionRule]:
        scale, moves = self.config.score_scale, self.config.window_moves
        # A window that moves counts the query's own position too.
        return [
            AttentionRule(scale, window - int(moves) if window else None, moves, causal)
            for window, causal in self.config.layers
        ]

    def row_projection(self) -> Projection:
        return projection_of(self.fc.weight, self.hidden_norm.weight, self.config.rms_norm_eps)

    def context(self, rows: Tensor, positions: Tensor, kernels: Kernels = PLAIN) -> list[KeysValues]:
        """Each layer's keys and values for the target's rows. No row looks at another, so requests can be mixed."""
        return self.projected_context(self.hidden_norm(self.fc(rows)), positions, kernels)

    def projected_context(self, hidden: Tensor, positions: Tensor, kernels: Kernels = PLAIN) -> list[KeysValues]:
        """The same for rows that have been through `fc` and `hidden_norm`."""
        angles = Rotation(self.config, positions).angles
        attentions = (layer.self_attn for layer in self.layers if isinstance(layer, Layer))
        return [attention.keys_values(hidden, angles, kernels) for attention in attentions]

    def run_blocks(
        self, anchor_tokens: Tensor, positions: Tensor, attends: Iterable[Attend], kernels: Kernels
    ) -> Tensor:
        """The final hidden states [batch, anchors, block_size, hidden] of the blocks that start at the anchors.

        `anchor_tokens` is [batch, anchors] and `positions` [batch, anchors, block_size].
        """
        tokens = torch.full_like(positions, self.config.mask_token_id)
        tokens[..., 0] = anchor_tokens
        hidden = self.embed_tokens(tokens.flatten(1))
        if self.config.embedding_scale != 1:
            hidden = hidden * self.config.embedding_scale
        angles = Rotation(self.config, positions.flatten(1)).angles
        return torch.unflatten(self.run_layers(hidden, angles, attends, kernels), 1, positions.shape[1:])

    def run_layers(self, hidden: Tensor, angles: Angles, attends: Iterable[Attend], kernels: Kernels) -> Tensor:
        for layer, layer_attend in zip(self.layers, attends, strict=True):
            hidden = layer(hidden, angles, layer_attend, kernels)
        output: Tensor = self.norm(hidden)
        return output

    def head_inputs(self, hidden: Tensor) -> Tensor:
        """From the final hidden states to what `lm_head` reads."""
        return hidden

    def block(self, anchor_tokens: Tensor, positions: Tensor, context: Iterable[KeysValues], visible: Tensor) -> Tensor:
        """`run_blocks` for training, on a context that lies in no cache.

        `visible` says what each block row attends to: [batch, block rows or 1, context positions + block rows].
        """

        def attend_to(before: KeysValues, scale: float, queries: Tensor, own: KeysValues) -> Tensor:
            joined = (torch.cat(parts, dim=1) for parts in zip(before, own, strict=True))
            return attend(queries, KeysValues(*joined), visible, scale)

        layers = zip(context, self.attention_rules, strict=True)
        attends = [partial(attend_to, before, rule.scale) for before, rule in layers]
        return self.run_blocks(anchor_tokens, positions, attends, PLAIN)

    def scale_logits(self, logits: Tensor) -> Tensor:
        """What follows `lm_head`, before the Markov head or the selector."""
        config = self.config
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
