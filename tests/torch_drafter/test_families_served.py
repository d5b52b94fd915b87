"""EAGLE-3, MTP heads and DeepSeek-V4's drafter on `torch:`, against their publishers' outputs."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import checkpoint_edits as edits
from support import model_cases as cases
from support import wire
from support.model_cases import Fixture
from support.python_drafters import LastTokens
from support.worker import PATIENCE_S, Worker

import dsparkd
from dsparkd.torch_drafter import load, read_spec
from dsparkd.torch_drafter.checkpoint import Checkpoint
from dsparkd.torch_drafter.experts import Mixture, Router


def drafter_of(fixture, window=40, folder=None, **options):
    shape = fixture.geometry(window)
    sizes = {name: getattr(shape, name) for name in ("window", "num_spec", "max_slots", "max_rows")}
    identity = bytes.fromhex(shape.identity) if folder or fixture.is_built_in else None
    return load(folder or fixture.folder, target=fixture.target, identity=identity, **sizes | options)


@contextmanager
def session_with(fixture, window=40, folder=None, **options):
    with (
        dsparkd.Worker(drafter_of(fixture, window, folder, **options)) as worker,
        wire.Session(wire.connect(worker.endpoint), fixture.geometry(window)) as session,
    ):
        assert wire.frame_status(session.hello()) == wire.OK
        yield session


@pytest.mark.parametrize("name", cases.FAMILY_NAMES)
def test_drafts_are_those_of_the_reference_code(name):
    fixture = Fixture(name)
    with session_with(fixture) as session:
        for check in cases.CHECKS:
            check(session, fixture)


@pytest.mark.parametrize("name", [name for name in cases.FAMILY_NAMES if name != "speculators_eagle31"])
def test_a_window_that_overflows(name):
    fixture = Fixture(name)
    assert any(case.window == 6 for run in fixture.sequences(6) for case in run)
    with session_with(fixture, 6) as session:
        cases.check_rounds(session, fixture)


@pytest.mark.parametrize("name", ["speculators_eagle31", "deepseek_v3_mtp", "deepseek_v41_dspark"])
def test_bfloat16_gives_the_same_tokens_with_the_same_experts(name, monkeypatch):
    """Rounding can tip a router's close choice, and with random weights another expert gives another draft."""
    fixture, routes, route = Fixture(name), [], Router.forward

    def record(*arguments):
        routes.append(route(*arguments))
        return routes[-1]

    for dtype, forward in (("float32", record), ("bfloat16", lambda *_: routes.pop(0))):
        with session_with(fixture, dtype=dtype) as session, monkeypatch.context() as patched:
            patched.setattr(Router, "forward", forward)
            for case in fixture.cases:
                assert cases.step(session, case.request(0))[0].ids == case.ids


def test_serve_takes_the_taps_and_the_number_of_drafts():
    fixture = Fixture("specforge_eagle3")
    flags = [f"--drafter=torch:{fixture.folder}", "--threads=1", "--window=40", "--taps=0,2,4", "--num-spec=2"]
    with Worker(*flags, *fixture.target_flags, geometry=None) as worker:
        worker.geometry = fixture.geometry(40, taps=(0, 2, 4), num_spec=2)
        with worker.session() as session:
            cases.check_alone(session, fixture)


@pytest.mark.parametrize("name", ["speculators_eagle31", "glm4_moe_mtp"])
def test_a_context_of_many_pages_does_not_depend_on_how_it_came(name):
    """One slot gets it whole. The other gets it round by round, each time after rows that are rolled back."""
    fixture = Fixture(name)
    size = fixture.geometry().row_bytes
    rows = b"".join(case.rows for case in 2 * fixture.cases)

    def send(slot, first, end, rows, flags=wire.NEED_DRAFT):
        entry = wire.Entry(slot, 1, first, end - first, end, 7, flags | (0 if first else wire.NEW_GEN))
        return cases.step(session, (entry, rows[first * size : end * size]))[0]

    with session_with(fixture, 200) as session:
        for first, end in [(0, 63), (63, 64), (64, 65), (65, 128), (128, 140)]:
            whole, stepwise = send(0, 0, end, rows), send(1, first, end, rows)
            assert whole.ids == stepwise.ids and np.allclose(whole.margin, stepwise.margin, atol=1e-3)
            send(1, end, end + 3, rows[size:], flags=0)


@pytest.mark.parametrize("name", ["speculators_eagle31", "qwen35_mtp"])
def test_a_request_with_no_rows_or_foreign_tokens_gets_drafts_that_owe_nothing_to_others(name):
    fixture = Fixture(name)
    case, empty = fixture.cases[1], (wire.Entry(0, 1, 0, 0, 0, 7, wire.NEW_GEN | wire.NEED_DRAFT), b"")
    with session_with(fixture) as session:
        (first,) = cases.step(session, empty)
        entry, rows = case.request(0)
        for token in (-1, 2**31 - 1):
            assert cases.step(session, (entry, rows[:-4] + np.int32(token).tobytes()))[0].status == wire.OK
        assert cases.step(session, empty) == [first] and first.status != wire.ENTRY_INTERNAL


def test_the_drawn_token_is_the_one_fed_back(tmp_path):
    """With the drawn token's embedding in place of the best one's, greedy drafting must see the same second logits."""
    fixture = Fixture("speculators_eagle3")
    case = fixture.cases[1]
    with session_with(fixture) as session:
        cases.begin_sampled(session)
        draws = (cases.sampled_step(session, [case.request(0)], [1], seed) for seed in range(200))
        (drawn,), (support,), (q,) = next(draw for draw in draws if draw[0][0].ids[0] != case.ids[0])

    def swap(old):
        table = np.frombuffer(old.data, "<u2").reshape(old.shape).copy()
        table[case.ids[0]] = table[drawn.ids[0]]
        return old._replace(data=table.tobytes())

    edits.tensor("embed_tokens.weight", swap)(fixture.copy_to(tmp_path))
    with session_with(fixture, folder=tmp_path) as session:
        (greedy,) = cases.step(session, case.request(0))
    second, best = np.sort(q[1])[-2:]
    assert greedy.ids[:2] == (case.ids[0], support[1][q[1].argmax()])
    assert 0.7 * np.log(best / second) == pytest.approx(greedy.margin[1], abs=0.13)
    assert abs(greedy.margin[1] - case.margins[1]) > 0.26


@pytest.mark.parametrize("name", ["specforge_eagle3", "speculators_eagle3_sliding", "deepseek_v41_dspark"])
def test_projected_rows_give_the_same_drafts(name):
    fixture = Fixture(name)
    with (
        dsparkd.Worker(drafter_of(fixture)) as worker,
        dsparkd.Client(worker.endpoint, deadline_ms=1000 * PATIENCE_S) as client,
    ):
        client.wait_ready(PATIENCE_S)
        client.prefer_projected_rows(PATIENCE_S)
        assert client.projection() is not None
        for case, index in zip(fixture.cases, fixture.index["cases"], strict=True):
            rows = np.frombuffer(case.rows, np.uint16).reshape(case.n_rows, -1)[:, : fixture.index["row_width"]]
            client.admit(0)
            client.append(0, case.first_pos, rows.copy(), tokens=index["token_ids"])
            assert tuple(client.draft([dsparkd.Ask(0, case.anchor_token)])[0].ids) == case.ids
            client.release(0)


@pytest.mark.parametrize("name", ["specforge_eagle31", "qwen35_mtp"])
def test_no_projection_is_offered_that_the_formula_cannot_give(name):
    assert drafter_of(Fixture(name)).row_projection() is None


@pytest.mark.parametrize("name", ["deepseek_v3_mtp", "deepseek_v4_dspark"])
def test_quantised_experts_keep_their_stored_size(name):
    fixture = Fixture(name)
    model = Checkpoint(fixture.folder).load(torch.device("cpu"), torch.float32)
    held = [each for m in model.modules() if isinstance(m, Mixture) for each in (m.gate_proj, m.up_proj, m.down_proj)]
    prefix = "mtp." if "v4" in name else "model.layers.2."
    stored = [each for key, each in fixture.weights.items() if key.startswith(prefix) and ".experts." in key]
    assert sum(each.values.nbytes + each.coding.scales.nbytes for each in held) == sum(len(t.data) for t in stored)


def test_an_output_table_that_is_there_is_used_although_the_text_model_is_said_to_be_tied(tmp_path):
    fixture = Fixture("qwen35_moe_mtp")
    edits.configure(text_config=fixture.config["text_config"] | {"tie_word_embeddings": True})(
        fixture.copy_to(tmp_path)
    )
    with session_with(fixture, folder=tmp_path) as session:
        cases.check_alone(session, fixture)


def test_a_heads_identity_is_its_config_and_tensors_however_they_are_sharded(tmp_path):
    fixture = Fixture("qwen35_moe_mtp")
    (tmp_path / "config.json").write_bytes((fixture.folder / "config.json").read_bytes())

    def identity_with(changed):
        tensors = fixture.weights | {name: fixture.weights[name]._replace(data=bytes(96)) for name in changed}
        cases.write_tensors(tmp_path / edits.WEIGHTS, tensors)
        return read_spec(tmp_path).identity

    assert read_spec(fixture.folder).identity == identity_with(["model.language_model.norm.weight"])
    assert read_spec(fixture.folder).identity != identity_with(["mtp.norm.weight"])


def test_the_drafter_of_deepseek_v41_flash_accepts_pli_labs_hello_and_our_own(tmp_path):
    """The spec comes from a config with the real sizes. No weights are at hand, so nothing is drafted."""
    fixture, theirs = Fixture("deepseek_v41_dspark"), wire.Geometry()
    sizes = {"hidden_size": 5120, "vocab_size": 129280, "sliding_window": 128, "dspark_noise_token_id": 128799}
    config = fixture.config["text_config"] | sizes | {"dspark_target_layer_ids": [37, 38, 39]}
    edits.configure(text_config=config)(fixture.copy_to(tmp_path))
    drafter = LastTokens(dsparkd.Geometry())
    drafter.spec = read_spec(tmp_path, identity=bytes.fromhex(theirs.identity))
    assert drafter.spec.geometry.taps == (36, 37, 38)
    with dsparkd.Worker(drafter) as worker:
        for taps, accepted in {
            (37, 38, 39): True,
            (36, 37, 38): True,
            (37, 38, 38): False,
            (38, 39, 40): False,
        }.items():
            with wire.Session(wire.connect(worker.endpoint), replace(theirs, taps=taps), sum(taps)) as session:
                assert (wire.frame_status(session.hello()) == wire.OK) == accepted
        with dsparkd.Client(worker.endpoint, drafter.spec, taps=theirs.taps) as client, pytest.raises(ConnectionError):
            client.wait_ready(PATIENCE_S)


def test_the_command_in_the_refusal_of_a_pickle_converts_it(tmp_path):
    fixture = Fixture("original_eagle3")
    weights = fixture.copy_to(tmp_path) / edits.WEIGHTS
    torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    with pytest.raises(dsparkd.ConfigError, match="pickle") as refusal:
        drafter_of(fixture, folder=tmp_path)
    subprocess.run(sys.executable + str(refusal.value).partition(": python")[2], shell=True, cwd=tmp_path, check=True)
    with session_with(fixture, folder=tmp_path) as session:
        cases.check_alone(session, fixture)
