"""Compares a device's fast path with plain PyTorch, on a small step of the real model, before it serves anyone.

Each kernel is compared on the very inputs that the plain one gets. Whole steps could not be held to so tight a bound:
in bfloat16, rounding alone changes a draft now and then, and with it all that follow.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from dsparkd.spec import DEFAULT_MAX_MODEL_LEN, Geometry
from dsparkd.torch_drafter.attention import AttentionRule, Contexts, KeysValues
from dsparkd.torch_drafter.kernels import PLAIN, Angles, Kernels
from dsparkd.torch_drafter.matrices import Matrices
from dsparkd.torch_drafter.network import Network
from dsparkd.torch_drafter.picking import LowRankBias, Scores
from dsparkd.torch_drafter.pipeline import Pipeline
from dsparkd.torch_drafter.plan import Request
from dsparkd.torch_drafter.runner import FastPath, Runner
from dsparkd.torch_drafter.stages import Compiler

# As a share of the expected result's size. For bfloat16 it is eight times the error of one rounding.
TOLERANCES = {torch.float32: 2**-10, torch.bfloat16: 2**-5}
BATCH_REPEATS = 16
WINDOW = 200
# A full window that starts inside a page and wraps around its ring of pages, and a context of a few positions.
REQUESTS = (Request(1, 250, 250 + WINDOW, 0, WINDOW, anchor_token=1), Request(0, 0, 5, WINDOW, 5))


class MismatchError(Exception):
    pass


def check(model: Network, geometry: Geometry, runner: Runner, fast: FastPath) -> None:
    """Raises MismatchError, or whatever keeps the kernels from compiling or the graphs from being captured."""
    row_count = sum(request.row_count for request in REQUESTS)
    small = replace(geometry, window=WINDOW, max_slots=len(REQUESTS), max_rows=row_count, num_spec=1)
    values = torch.randn(row_count, small.row_bytes // 2, generator=torch.Generator().manual_seed(0), device="cpu")
    rows = values.bfloat16().view(torch.uint8).numpy()

    def margins_with(kernels: Kernels, compiler: Compiler) -> Tensor:
        with runner.running():
            pipeline = Pipeline(model, small, runner, kernels, compiler)
        if not all(pipeline.cache.hold(request.slot, request.begin, request.end) for request in REQUESTS):
            raise MemoryError("the device has no room for the cache")
        steps = [[request._replace(wanted=1, seed=seed) for request in REQUESTS] for seed in (None, (0, 0))]
        return torch.tensor(
            np.array([pipeline.step(rows, step, DEFAULT_MAX_MODEL_LEN)["margins"].copy() for step in steps])
        )

    tolerance = TOLERANCES[model.dtype]
    called = margins_with(Compared(fast.kernels, tolerance), Compiler())
    replayed = margins_with(fast.kernels, fast.make_compiler())
    _require("a replayed step", torch.isclose(replayed, called, rtol=tolerance, atol=tolerance))


class Compared(Kernels):
    """Runs each operation both ways, and goes on with the fast result."""

    def __init__(self, fast: Kernels, tolerance: float) -> None:
        self._fast = fast
        self._tolerance = tolerance

    def norm_and_rotate(self, heads: Tensor, norm: nn.RMSNorm, angles: Angles) -> Tensor:
        return self._agreed("rotation", *(way.norm_and_rotate(heads, norm, angles) for way in (self._fast, PLAIN)))

    def activate(self, gate: Tensor, up: Tensor, use_gelu: bool) -> Tensor:
        return self._agreed("activation", *(way.activate(gate, up, use_gelu) for way in (self._fast, PLAIN)))

    def add_projection(self, residual: Tensor, projection: nn.Linear, inputs: Tensor) -> Tensor:
        results = (way.add_projection(residual.clone(), projection, inputs) for way in (self._fast, PLAIN))
        return self._agreed("the residual", *results)

    def project_by_choice(self, matrices: Matrices, inputs: Tensor, choices: Tensor) -> Tensor:
        results = (way.project_by_choice(matrices, inputs, choices) for way in (self._fast, PLAIN))
        return self._agreed("an expert's product", *results)

    def attend(
        self, queries: Tensor, own: KeysValues, cached: KeysValues, contexts: Contexts, rule: AttentionRule
    ) -> Tensor:
        results = (way.attend(queries, own, cached, contexts, rule) for way in (self._fast, PLAIN))
        return self._agreed("attention", *results)

    def score(self, logits: Tensor, bias: LowRankBias | None, want_tiles: bool) -> Scores:
        # A large batch gets a kernel with larger tiles.
        many = None if bias is None else bias._replace(features=bias.features.repeat(BATCH_REPEATS, 1))
        self._agreed_scores(logits.repeat(BATCH_REPEATS, 1), many, want_tiles)
        return self._agreed_scores(logits, bias, want_tiles)

    def _agreed_scores(self, logits: Tensor, bias: LowRankBias | None, want_tiles: bool) -> Scores:
        fast, plain = self._fast.score(logits, bias, want_tiles), PLAIN.score(logits, bias, want_tiles=True)
        assert plain.tiles is not None
        # Rounding errors grow with the terms of a logit, and not with the margin.
        slack = self._tolerance * (1 + float(plain.tiles.highest.amax().abs()))
        _require("the margin", (fast.margin - plain.margin).abs() <= slack)
        _require("the best token", (fast.best == plain.best) | (plain.margin <= slack))
        for got, expected in zip(fast.tiles or (), plain.tiles, strict=want_tiles):
            _require("the rounded logits", torch.isclose(got, expected, rtol=TOLERANCES[got.dtype], atol=slack))
        return fast

    def _agreed(self, what: str, fast: Tensor, plain: Tensor) -> Tensor:
        """Each request or row is judged alone, so that a fault in a small one shows."""
        errors, sizes = (part.flatten(1).norm(dim=1) for part in (fast.float() - plain, plain.float()))
        _require(what, errors <= self._tolerance * sizes)
        return fast


def _require(what: str, agrees: Tensor) -> None:
    if not agrees.all():
        raise MismatchError(f"{what} differs from plain PyTorch's")
