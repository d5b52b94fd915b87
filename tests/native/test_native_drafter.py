"""`dsparkd serve --drafter dspark:DIR`, through the wire."""

import json
import math
import os
import platform
import struct
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import checkpoint_edits as edits
from support import model_cases as cases
from support import process, rounded, wire
from support.worker import Worker, run

fixture_of = cache(cases.Fixture)
VANILLA = fixture_of("vanilla")
SLOW_STEP_WARNING = "clients give up after 50 ms"


def instruction_sets():
    """Best first, by the kernel's account of the CPU rather than the program's."""
    if platform.machine() == "aarch64":
        return ["neon"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "avx512vl", "avx512dq", "avx512bw"}, "avx2": {"avx2", "fma"}, "baseline": set()}
    return [name for name, needed in needs.items() if needed <= flags]


# A sanitizer slows the lesser ones too much. The C++ tests take those through it.
BEST, *LESSER = instruction_sets()
on_each_instruction_set = pytest.mark.parametrize(
    "isa", [BEST, *(pytest.param(name, marks=pytest.mark.release_only) for name in LESSER)]
)


def serve(folder, geometry, *flags, threads=2):
    flags += ("--target", folder / "target")
    return Worker("--drafter", f"dspark:{folder}", "--threads", threads, *flags, geometry=geometry)


def refusal(folder, *flags):
    result = run("serve", "--listen", "127.0.0.1:0", "--drafter", f"dspark:{folder}", *flags)
    assert result.returncode == 1, result.stderr
    error = json.loads(result.stdout)["error"]
    assert error["kind"] == "config"
    return error["message"]


@pytest.fixture
def copy(tmp_path):
    return VANILLA.copy_to(tmp_path / "checkpoint")


@on_each_instruction_set
@pytest.mark.parametrize(("name", "window"), cases.SETUPS)
def test_every_case_matches_the_reference(name, window, isa):
    fixture = fixture_of(name)
    with serve(fixture.folder, fixture.geometry(window), "--isa", isa) as worker, worker.session() as session:
        assert session.stats()["instruction_set"] == isa
        for check in cases.CHECKS:
            check(session, fixture)


@on_each_instruction_set
@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("name", ["vanilla", "rnn", "zlab_dflash2_scaled", "deepspec_gemma4"])
def test_a_result_depends_on_neither_the_batch_nor_the_threads(name, weights, isa):
    fixture = fixture_of(name)
    chosen, flags = fixture.cases_within(40)[-4:], ("--isa", isa, "--weights", weights)
    with serve(fixture.folder, fixture.geometry(40), *flags, threads=1) as worker, worker.session() as session:
        alone = [cases.step(session, case.request(0))[0] for case in chosen]
    with serve(fixture.folder, fixture.geometry(40), *flags, threads=3) as worker, worker.session() as session:
        for count in range(1, len(chosen) + 1):
            requests = [case.request(slot) for slot, case in enumerate(chosen[-count:])]
            assert cases.step(session, *requests) == alone[-count:]


@on_each_instruction_set
@pytest.mark.parametrize("name", cases.NAMES)
def test_int8_is_as_exact_as_float32_on_weights_that_it_holds_exactly(name, isa, tmp_path):
    """The reference is `bf16`, which computes in float32. int4's is in tests/torch_drafter/test_quantised.py."""
    fixture = fixture_of(name)
    rounded.round_checkpoint(fixture.copy_to(tmp_path), "int8")

    def drafts(weights):
        flags = ("--isa", isa, "--weights", weights)
        with serve(tmp_path, fixture.geometry(40), *flags) as worker, worker.session() as session:
            assert session.stats()["weights"] == weights
            return rounded.drafts_of(session, fixture)

    for draft, expected in zip(drafts("int8"), drafts("bf16"), strict=True):
        assert draft.status == expected.status and any(draft.ids)
        for at, token in enumerate(expected.ids):
            assert abs(draft.margin[at] - expected.margin[at]) <= cases.FLOAT32.margin
            assert abs(draft.confidence[at] - expected.confidence[at]) <= cases.FLOAT32.confidence
            if draft.ids[at] != token:
                # A tie may go the other way, and the drafts after it then follow another token.
                assert expected.margin[at] <= cases.FLOAT32.margin
                break


@pytest.mark.release_only
def test_int4s_sampled_drafts_are_true_to_their_q():
    with serve(VANILLA.folder, VANILLA.geometry(32), "--weights", "int4") as worker, worker.session() as session:
        cases.begin_sampled(session)
        # For each draw, where it lies in its own distribution. That is uniform if the draws are true to q.
        places, chance = [], np.random.default_rng(0)
        for seed in range(400):
            (drawn,), (supports,), (qs,) = cases.sampled_step(session, [VANILLA.cases[0].request(0)], [1], seed)
            for token, support, q in zip(drawn.ids, supports, qs, strict=True):
                (own,) = q[support == token]
                places.append(q[q > own].sum() + chance.random() * q[q == own].sum())
    counts, expected = np.histogram(places, 10, (0, 1))[0], len(places) / 10
    assert ((counts - expected) ** 2 / expected).sum() < 27.9  # The 99.9th percentile, on 9 degrees.


@on_each_instruction_set
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_rounding_hides_no_row_that_is_not_finite(isa, weights):
    entry, rows = VANILLA.cases[0].request(0)
    flags = ("--isa", isa, "--weights", weights)
    with serve(VANILLA.folder, VANILLA.geometry(32), *flags) as worker, worker.session() as session:
        (clean,) = cases.step(session, (entry, rows))
        for value in (cases.BF16_NAN, cases.BF16_INFINITY):
            spoiled, beside = cases.step(session, (entry, rows[:-2] + value), VANILLA.cases[0].request(1))
            assert (spoiled.status, beside) == (wire.ENTRY_INTERNAL, clean)
        assert session.stats()["non_finite_entries"] == 2


def test_the_checkpoint_supplies_the_spec():
    with Worker("--drafter", f"dspark:{VANILLA.folder}", geometry=None) as worker:
        worker.geometry = VANILLA.geometry()
        with worker.session() as session:
            cases.check_alone(session, VANILLA)
            stats = session.stats()
    assert (stats["instruction_set"], stats["weights"]) == (BEST, "bf16")
    assert stats["threads"] == len(os.sched_getaffinity(0))
    assert (SLOW_STEP_WARNING in worker.log) == (stats["warm_step_ms"] > 50)


def test_the_timing_at_the_start_uses_full_windows():
    with serve(VANILLA.folder, VANILLA.geometry(300, max_slots=1, max_rows=300)) as worker:
        worker.wait_for_log("requests with 300 positions takes")


@pytest.mark.release_only
def test_quantised_weights_halve_the_cache():
    geometry, config = VANILLA.geometry(4000, max_slots=16, max_rows=4000), VANILLA.config
    values = 16 * 4000 * config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * config["head_dim"]
    entry, rows = wire.Entry(0, 1, 0, 4000, 4000, flags=wire.NEW_GEN), bytes(4000 * geometry.row_bytes)

    def resident_bytes(weights):
        with serve(VANILLA.folder, geometry, "--weights", weights) as worker, worker.session() as session:
            for slot in range(16):
                cases.step(session, (replace(entry, slot=slot), rows))
            return 1024 * process.resident_kib(worker.process.pid)

    # Each head has a scale too, and quantised products take some scratch.
    assert 1.5 < (resident_bytes("bf16") - resident_bytes("int8")) / values < 2.1


def test_fewer_drafts_are_the_first_of_the_whole_block():
    with serve(VANILLA.folder, VANILLA.geometry(32, num_spec=3)) as worker, worker.session() as session:
        cases.check_alone(session, VANILLA)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--num-spec", 8), "block_size"),
        (("--hidden", 64), "--hidden"),
        (("--taps", "1,2"), "--taps"),
        (("--vocab-size", 2000), "--vocab-size"),
        (("--noise-token", 1), "--noise-token"),
        (("--isa", "neon" if "baseline" in instruction_sets() else "avx2"), BEST),
        (("--device", "cuda"), "--device"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(flags, named):
    assert named in refusal(VANILLA.folder, *flags)


def with_header(change):
    """`change` edits the header's entry for one tensor, given all the entries."""

    def rewrite(content):
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        header[edits.UP] |= change(header)
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + content[start:]

    return edits.rewrite(edits.WEIGHTS, rewrite)


GATE = edits.UP.replace("up_proj", "gate_proj")
LYING_HEADERS = {
    "offsets beyond the file": (with_header(lambda _: {"data_offsets": [1 << 40, 1 << 41]}), "cut off"),
    "offsets backwards": (with_header(lambda all_: {"data_offsets": all_[GATE]["data_offsets"][::-1]}), "data_offsets"),
    "negative offsets": (with_header(lambda _: {"data_offsets": [-2, 0]}), "data_offsets"),
    "another tensor's bytes": (with_header(lambda all_: all_[GATE]), "overlaps"),
    "a shape larger than its bytes": (with_header(lambda _: {"shape": [4096, 4096]}), "does not fit"),
    "a shape that wraps around": (
        with_header(lambda all_: {"shape": [(1 << 63) + math.prod(all_[GATE]["shape"])]}),
        "does not fit",
    ),
    "a header longer than the file": (edits.rewrite(edits.WEIGHTS, lambda old: b"\xff" * 8 + old[8:]), "header claims"),
    "bytes after the tensors": (edits.rewrite(edits.WEIGHTS, lambda old: old + bytes(2)), "follow the last tensor"),
}


@pytest.mark.parametrize("name", edits.BROKEN | LYING_HEADERS)
def test_a_broken_checkpoint_is_refused(name, copy):
    edit, named = (edits.BROKEN | LYING_HEADERS)[name]
    edit(copy)
    assert named in refusal(copy)


@pytest.mark.parametrize("name", edits.HARMLESS)
def test_a_harmless_change_alters_only_the_identity(name, copy):
    edits.HARMLESS[name](copy)
    with Worker("--drafter", f"dspark:{copy}", "--window", 32, geometry=None) as worker:
        worker.geometry = VANILLA.geometry(32, identity=cases.identity(copy))
        with worker.session() as session:
            cases.check_alone(session, VANILLA)
        with wire.Session(worker.connect(), VANILLA.geometry(32), session_id=8) as session:
            assert wire.frame_status(session.hello()) == wire.IDENTITY_MISMATCH


def test_overwriting_the_checkpoint_leaves_a_running_worker_alone(copy):
    with serve(copy, VANILLA.geometry(32)) as worker, worker.session() as session:
        (copy / edits.WEIGHTS).write_bytes(b"")
        cases.check_alone(session, VANILLA)


@pytest.mark.release_only
def test_a_large_checkpoint_shows_hashing_progress_and_warns_of_a_slow_step(copy):
    """A vocabulary of zeros, in a sparse file of over 256 MiB."""
    vocabulary = 750_000
    tensors = cases.read_tensors(copy / edits.WEIGHTS)
    grown = {name: tensors.pop(name) for name in list(tensors) if tensors[name].shape[0] == 1024}
    header, end = {}, 0
    for name, tensor in (tensors | grown).items():
        shape = [vocabulary, tensor.shape[1]] if name in grown else tensor.shape
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with (copy / edits.WEIGHTS).open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + b"".join(tensor.data for tensor in tensors.values()))
        file.truncate(8 + len(text) + end)
    edits.configure(vocab_size=vocabulary)(copy)

    flags = ("--threads", 1, "--isa", instruction_sets()[-1], "--max-slots", 1, "--max-rows", 128)
    with Worker("--drafter", f"dspark:{copy}", *flags, geometry=None) as worker:
        worker.wait_for_log(r"hashing the checkpoint for its identity: \d+ %")
        worker.geometry = VANILLA.geometry(
            vocab_size=vocabulary, max_slots=1, max_rows=128, identity=cases.identity(copy)
        )
        with worker.session() as session:
            warm_step_ms = session.stats()["warm_step_ms"]
    assert (SLOW_STEP_WARNING in worker.log) == (warm_step_ms > 50)
