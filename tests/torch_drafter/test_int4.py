"""The native drafter in int4, against the PyTorch model with the same weights and the same rounding of inputs."""

from dataclasses import replace

import numpy as np
import torch
from support import model_cases as cases
from support import rounded, wire
from support.worker import Worker

import dsparkd
from dsparkd.torch_drafter import read_spec
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.runner import Runner


def to_levels(values, bits):
    step = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return (values / step).round() * step


def round_input(bits):
    return lambda _module, inputs: torch.cat([to_levels(band, bits) for band in inputs[0].split(256, -1)], -1)


def reference_drafts(fixture, folder, geometry):
    cpu, target = torch.device("cpu"), str(folder / "target")
    model = Checkpoint(str(folder), target).load(cpu, torch.float32)
    model.join_projections = lambda: None  # Joined ones would pass the hooks by.
    exact = model.projected_context
    model.projected_context = lambda *given: [[to_levels(heads, 16) for heads in layer] for layer in exact(*given)]
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and rounded.LAYER_MATRIX.search(name):
            module.register_forward_pre_hook(round_input(8))
        elif name == "fc" or name.endswith("kernel_projection"):
            module.register_forward_pre_hook(round_input(16))
    spec = replace(read_spec(str(folder), target=target, window=40), identity=bytes.fromhex(geometry.identity))
    with (
        dsparkd.Worker(TorchDrafter(model, spec, Runner(cpu))) as worker,
        wire.Session(wire.connect(worker.endpoint), geometry) as session,
    ):
        assert wire.frame_status(session.hello()) == wire.OK
        return rounded.drafts_of(session, fixture)


def agreements(fixture, folder):
    """For each case, whether the two give the same ids, and the same figures within float32's tolerance."""
    geometry = fixture.geometry(40)
    rounded.round_checkpoint(fixture.copy_to(folder), "int4")
    flags = (f"--drafter=dspark:{folder}", f"--target={folder}/target", "--weights=int4", "--threads=1")
    with Worker(*flags, geometry=geometry) as worker, worker.session() as session:
        assert session.stats()["weights"] == "int4"
        drafts = rounded.drafts_of(session, fixture)
    return [
        draft.ids == expected.ids
        and any(draft.ids)
        and np.allclose(draft.margin, expected.margin, 0, cases.FLOAT32.margin)
        and np.allclose(draft.confidence, expected.confidence, 0, cases.FLOAT32.confidence)
        for draft, expected in zip(drafts, reference_drafts(fixture, folder, geometry), strict=True)
    ]


def test_it_is_as_exact_as_float32_except_where_an_input_rounds_the_other_way(tmp_path):
    """An input halfway between two levels may go to either, and all that follows then differs.

    That happens in about one case in ten. A fault in the arithmetic would spoil every case of some fixture.
    """
    results = {name: agreements(cases.Fixture(name), tmp_path / name) for name in cases.NAMES}
    assert all(map(any, results.values())), results
    assert np.concatenate(list(results.values())).mean() > 0.75, results
