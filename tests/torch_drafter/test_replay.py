"""The pipeline under the rules of CUDA graphs, on the CPU: padded batches, and stages replayed without their Python.

This shows that the stages can be captured. It makes no CUDA call, so it says nothing about those.
"""

import pytest
import torch
from support import model_cases, wire
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dsparkd
from dsparkd.torch_drafter import read_spec
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.runner import Runner, doubling_sizes


class Graph(TorchDispatchMode):
    """Records operations, and repeats them on the very same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        # Indexing has that tag for the sake of boolean masks.
        by_numbers = operation is torch.ops.aten.index.Tensor and all(index.dtype == torch.int64 for index in args[1])
        assert by_numbers or not waits, f"{operation} would wait for the device"
        outputs = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, outputs))
        return outputs

    def replay(self):
        for operation, args, kwargs, outputs in self.calls:
            for old, new in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class ReplayingRunner(Runner):
    def sizes(self, limit):
        return doubling_sizes(limit)

    def compile(self, stage):
        stage()
        with Graph() as graph:
            stage()
        return graph.replay


@pytest.mark.parametrize(("name", "window"), model_cases.SETUPS[1:])
def test_padded_and_replayed_stages_give_the_reference_drafts(name, window):
    fixture, cpu = model_cases.Fixture(name), torch.device("cpu")
    model = Checkpoint(str(fixture.folder), fixture.target).load(cpu, torch.float32)
    drafter = TorchDrafter(
        model, read_spec(str(fixture.folder), target=fixture.target, window=window), ReplayingRunner(cpu)
    )
    with (
        dsparkd.Worker(drafter) as worker,
        wire.Session(wire.connect(worker.endpoint), fixture.geometry(window)) as link,
    ):
        assert wire.frame_status(link.hello()) == wire.OK
        for check in model_cases.CHECKS:
            check(link, fixture)
