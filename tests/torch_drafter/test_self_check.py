"""What happens at the start: the comparison of a fast path with plain PyTorch, and the timing."""

import itertools
import logging
import time

import pytest
import torch
from support import model_cases, wire

import dsparkd
from dsparkd.torch_drafter import load, read_spec
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.kernels import Angles, Kernels
from dsparkd.torch_drafter.pipeline import Pipeline
from dsparkd.torch_drafter.runner import FastPath, Runner
from dsparkd.torch_drafter.stages import Compiler

VANILLA = model_cases.Fixture("vanilla")
CPU = torch.device("cpu")


class Sound(Kernels):
    name = "fast"


class ForgetsOldPositions(Sound):
    def attend(self, queries, own, cached, contexts, rule):
        return super().attend(queries, own, cached, contexts, rule._replace(sliding_window=128))


class TurnsBackwards(Sound):
    def norm_and_rotate(self, heads, norm, angles):
        return super().norm_and_rotate(heads, norm, Angles(angles.cos, -angles.sin))


class SwapsGateAndUp(Sound):
    def activate(self, gate, up, use_gelu):
        return super().activate(up, gate, use_gelu)


class DropsTheBias(Sound):
    def score(self, logits, bias, want_tiles):
        return super().score(logits, None, want_tiles)


class CannotCompile(Sound):
    def activate(self, gate, up, use_gelu):
        raise RuntimeError("Failed to find C compiler")


class ReplaysNothing(Compiler):
    def compile(self, stage):
        return lambda: None


class Device(Runner):
    def __init__(self, kernels, compiler):
        super().__init__(CPU)
        self.fast_path = lambda: FastPath(kernels(), compiler)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernels", "compiler", "cause"),
    [
        (Sound, Compiler, None),
        (ForgetsOldPositions, Compiler, "attention differs"),
        (TurnsBackwards, Compiler, "rotation differs"),
        (SwapsGateAndUp, Compiler, "activation differs"),
        (DropsTheBias, Compiler, "differs"),
        (CannotCompile, Compiler, "Failed to find C compiler"),
        (Sound, ReplaysNothing, "a replayed step differs"),
    ],
)
def test_a_fast_path_serves_only_if_it_agrees_with_plain_pytorch(kernels, compiler, cause, dtype, caplog):
    model = Checkpoint(str(VANILLA.folder)).load(CPU, dtype)
    drafter = TorchDrafter(model, read_spec(str(VANILLA.folder), window=32), Device(kernels, compiler))
    with (
        caplog.at_level(logging.WARNING, "dsparkd"),
        dsparkd.Worker(drafter) as worker,
        wire.Session(wire.connect(worker.endpoint), VANILLA.geometry(32)) as session,
    ):
        assert wire.frame_status(session.hello()) == wire.OK
        assert session.stats()["kernels"] == ("plain" if cause else "fast")
        model_cases.check_alone(
            session, VANILLA, model_cases.FLOAT32 if dtype == torch.float32 else model_cases.BFLOAT16
        )
    assert ("plain PyTorch serves" in caplog.text) == bool(cause) and (cause or "") in caplog.text


@pytest.mark.parametrize(("step_s", "requests", "context"), [(0.01, 20, 3000), (0.9, 4, 3000), (1.1, 4, 256)])
def test_the_timing_samples_on_as_many_full_windows_as_its_patience_allows(step_s, requests, context, monkeypatch):
    timed, step = [], Pipeline.step
    monkeypatch.setattr(Pipeline, "step", lambda *arguments: (timed.append(arguments[2]), step(*arguments))[1])
    monkeypatch.setattr(time, "perf_counter", itertools.count(0, step_s).__next__)
    drafter = load(str(VANILLA.folder), window=3000, max_slots=20)
    dsparkd.Worker(drafter).close()
    assert [(request.end - request.begin, request.wanted) for request in timed[-1]] == [(context, 7)] * requests
    assert all(request.seed for request in timed[-1]) and drafter.stats()["cached_positions"] == 0
