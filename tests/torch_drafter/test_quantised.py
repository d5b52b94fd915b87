"""The native drafter, quantised, against the PyTorch model with the same weights and the same rounding of inputs."""

import numpy as np
import pytest
import torch
from support import model_cases as cases
from support import rounded, wire
from support.worker import Worker

import dsparkd
from dsparkd.torch_drafter import read_spec
from dsparkd.torch_drafter.attention import KeysValues
from dsparkd.torch_drafter.autoregressive import Autoregressive
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.runner import Runner


def to_levels(values, bits):
    step = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return (values / step).round() * step


def round_input(bits):
    return lambda _module, inputs: torch.cat([to_levels(band, bits) for band in inputs[0].split(256, -1)], -1)


def round_results(owner, method, rounding):
    exact = getattr(owner, method)
    setattr(owner, method, lambda *given: rounding(exact(*given)))


def round_heads(keys_values):
    return KeysValues(*(to_levels(heads, 16) for heads in keys_values))


def round_what_is_cached(model):
    """A block's own keys and values are never cached. Those of an autoregressive drafter's steps are."""
    if isinstance(model, Autoregressive):
        round_results(model, "states", lambda states: to_levels(states, 16))
        for layer in model.layers:
            round_results(layer.self_attn, "_finish", round_heads)
    else:
        round_results(model, "projected_context", lambda layers: list(map(round_heads, layers)))


def reference_drafts(fixture, folder, target, weights):
    cpu, geometry = torch.device("cpu"), fixture.geometry(40)
    model = Checkpoint(str(folder), target).load(cpu, torch.float32)
    model.join_projections = lambda: None  # Joined ones would pass the hooks by.
    round_what_is_cached(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and rounded.LAYER_MATRIX.search(name):
            module.register_forward_pre_hook(round_input(8 if weights == "int4" else 16))
        elif name in ("fc", "eh_proj") or name.endswith("kernel_projection") or (name, weights) == ("lm_head", "int8"):
            module.register_forward_pre_hook(round_input(16))
    given = {"window": 40, "num_spec": geometry.num_spec, "identity": bytes.fromhex(geometry.identity)}
    spec = read_spec(str(folder), target=target, **given)
    with (
        dsparkd.Worker(TorchDrafter(model, spec, Runner(cpu))) as worker,
        wire.Session(wire.connect(worker.endpoint), geometry) as session,
    ):
        assert wire.frame_status(session.hello()) == wire.OK
        return rounded.drafts_of(session, fixture)


def agreements(fixture, folder, weights):
    """For each case, whether the two give the same ids, and the same figures within float32's tolerance."""
    rounded.round_checkpoint(fixture.copy_to(folder), weights)
    target = str(folder / "target") if fixture.target else None
    flags = (
        f"--drafter=dspark:{folder}",
        f"--weights={weights}",
        "--threads=1",
        *[f"--target={target}"] * bool(target),
    )
    with Worker(*flags, geometry=fixture.geometry(40)) as worker, worker.session() as session:
        assert session.stats()["weights"] == weights
        drafts = rounded.drafts_of(session, fixture)
    # int4's probabilities leave out the tokens that were no candidates, so they may be higher, but never lower.
    error_of = np.negative if fixture.is_autoregressive and weights == "int4" else np.abs
    return [
        draft.ids == expected.ids
        and any(draft.ids)
        and np.allclose(draft.margin, expected.margin, 0, cases.FLOAT32.margin)
        and error_of(np.subtract(draft.confidence, expected.confidence)).max() <= cases.FLOAT32.confidence
        for draft, expected in zip(drafts, reference_drafts(fixture, folder, target, weights), strict=True)
    ]


@pytest.mark.parametrize("name", cases.NATIVE_FAMILY_NAMES)
def test_an_autoregressive_drafter_in_int8_is_as_exact_as_float32(name, tmp_path):
    assert all(agreements(cases.Fixture(name), tmp_path, "int8"))


@pytest.mark.parametrize("names", [cases.NAMES, cases.NATIVE_FAMILY_NAMES], ids=["blocks", "autoregressive"])
def test_int4_is_as_exact_as_float32_except_where_an_input_rounds_the_other_way(names, tmp_path):
    """An input halfway between two levels may go to either, and all that follows then differs.

    That happens in about one case in ten. A fault in the arithmetic would spoil every case of some fixture.
    """
    results = {name: agreements(cases.Fixture(name), tmp_path / name, "int4") for name in names}
    assert all(map(any, results.values())), results
    assert np.concatenate(list(results.values())).mean() > 0.75, results
