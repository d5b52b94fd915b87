"""The GPU's code path on a CPU: Triton's interpreter, padded batches, and stages replayed without their Python.

Triton reads TRITON_INTERPRET when it is imported, so this module needs a process of its own. It makes no CUDA call, and
says nothing about those.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

import dsparkd
from dsparkd.torch_drafter import drafter, gpu, read_spec
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.model import Rotation
from dsparkd.torch_drafter.runner import FastPath, Runner
from dsparkd.torch_drafter.stages import PaddingCompiler
from support import model_cases, wire

CPU = torch.device("cpu")
INTERPRET = InterpretedFunction.run


class Graph(TorchDispatchMode):
    """Records operations and kernels on its first run, and after that repeats them on the very same memory."""

    def __init__(self, stage):
        super().__init__()
        self.stage, self.calls = stage, []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        # Indexing has that tag for the sake of boolean masks.
        by_numbers = operation is torch.ops.aten.index.Tensor and not any(i.dtype == torch.bool for i in args[1])
        assert by_numbers or not waits, f"{operation} would wait for the device"
        assert operation is not torch.ops.aten.lift_fresh.default, "a tensor made from Python's values is an upload"
        return self._record(operation, *args, **kwargs or {})

    def _record(self, operation, *args, **kwargs):
        with _disable_current_modes():
            outputs = operation(*args, **kwargs)
        self.calls.append((partial(operation, *args, **kwargs), outputs))
        return outputs

    def run(self):
        if not self.calls:
            with self, patch.object(InterpretedFunction, "run", lambda *a, **k: self._record(INTERPRET, *a, **k)):
                return self.stage()
        for call, outputs in self.calls:
            for old, new in zip(tree_leaves(outputs), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return None


class ReplayingCompiler(PaddingCompiler):
    def compile(self, stage):
        return Graph(stage).run


class EmulatedGpu(Runner):
    def fast_path(self):
        return FastPath(gpu.TritonKernels(), ReplayingCompiler)


@contextmanager
def session_with(fixture, window, dtype=torch.float32, self_check=False):
    """The interpreter is slow, so this skips the timing at the start, and by default the self-check."""
    model = Checkpoint(str(fixture.folder), fixture.target).load(CPU, dtype)
    shape = fixture.geometry(window)
    given = {"window": window, "num_spec": shape.num_spec, "identity": bytes.fromhex(shape.identity)}
    spec = read_spec(str(fixture.folder), target=fixture.target, **given)
    Rotation(model.config, torch.zeros(1))  # Uploads its frequencies, as the runs before a real capture do.
    with ExitStack() as stack:
        stack.enter_context(patch.object(drafter.TorchDrafter, "_rehearse_ms", return_value=0.0))
        if not self_check:
            stack.enter_context(patch.object(drafter.self_check, "check"))
        worker = stack.enter_context(dsparkd.Worker(drafter.TorchDrafter(model, spec, EmulatedGpu(CPU))))
        session = stack.enter_context(wire.Session(wire.connect(worker.endpoint), shape))
        session.link.sock.settimeout(240)
        assert wire.frame_status(session.hello()) == wire.OK
        yield session


def check_every_case(name, window, dtype=torch.float32, tolerance=model_cases.FLOAT32, self_check=False, count=None):
    """In as few steps as there can be. With `count`, only the first so many."""
    fixture = model_cases.Fixture(name)
    cases = fixture.cases_within(window)[:count]
    with session_with(fixture, window, dtype, self_check) as session:
        assert session.stats()["kernels"] == "triton"
        slots = session.geometry.max_slots
        for batch in (cases[first : first + slots] for first in range(0, len(cases), slots)):
            drafts = model_cases.step(session, *(case.request(slot) for slot, case in enumerate(batch)))
            for case, draft in zip(batch, drafts, strict=True):
                case.check(draft, tolerance)


def check_through_the_wire(name, check):
    fixture = model_cases.Fixture(name)
    with session_with(fixture, 40) as session:
        check(session, fixture)
