"""A mixture of experts, in place of a layer's MLP."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.kernels import Kernels
from dsparkd.torch_drafter.matrices import Matrices
from dsparkd.torch_drafter.model import Mlp

SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=1),
    "sigmoid": torch.sigmoid,
    "root_of_softplus": lambda logits: softplus(logits).sqrt(),
}


class Router(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.experts = experts = config.experts
        self.weight = nn.Buffer(torch.zeros(experts.total, config.hidden_size))
        self.bias = None if experts.scoring == "softmax" else nn.Buffer(torch.zeros(experts.total))

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, and their weights in float32. The bias counts in the choice alone."""
        experts = self.experts
        scores = SCORINGS[experts.scoring](linear(hidden.float(), self.weight))
        ranks = scores if self.bias is None else scores + self.bias
        if experts.kept_groups < experts.groups:
            groups = torch.unflatten(ranks, 1, (experts.groups, -1))
            merits = groups.topk(2).values.sum(dim=2)
            penalties = torch.full_like(merits, -torch.inf).scatter_(1, merits.topk(experts.kept_groups).indices, 0)
            ranks = (groups + penalties[:, :, None]).flatten(1)
        choices = ranks.topk(experts.active).indices
        weights = scores.gather(1, choices)
        return choices, weights * (experts.scale / weights.sum(dim=1, keepdim=True))


class Mixture(nn.Module):
    # Of all routed experts. They are no parameters, since they keep the type that they were stored in.
    gate_proj: Matrices
    up_proj: Matrices
    down_proj: Matrices

    def __init__(self, config: Config) -> None:
        super().__init__()
        experts = config.experts
        self.router = Router(config)
        self.shared = Mlp(config, experts.shared_width)
        self.shared_gate = nn.Linear(config.hidden_size, 1, bias=False) if experts.scoring == "softmax" else None

    def output(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        rows = hidden.flatten(0, -2)
        choices, weights = self.router(rows)
        inputs, choices = rows[:, None].expand(-1, choices.shape[1], -1).flatten(0, 1), choices.flatten()
        gate, up = (kernels.project_by_choice(part, inputs, choices) for part in (self.gate_proj, self.up_proj))
        routed = kernels.project_by_choice(self.down_proj, self.shared.activate(gate, up, kernels), choices)
        mixed: Tensor = (routed.view(*weights.shape, -1) * weights[:, :, None]).sum(dim=1)
        shared = self.shared.output(rows, kernels)
        if self.shared_gate is not None:
            shared = shared * self.shared_gate(rows).sigmoid()
        return (mixed + shared).to(hidden.dtype).view(hidden.shape)
