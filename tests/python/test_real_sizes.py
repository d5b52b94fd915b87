"""Hundreds of requests and thousands of positions, through the client and both real drafters."""

import os

import numpy as np
import pytest
from support import children, model_cases, process
from support.worker import PATIENCE_S, ROOT, SMALL, Worker, run

import dsparkd

VANILLA = model_cases.CHECKPOINTS / "vanilla"
PATIENT = {"deadline_ms": 1000 * PATIENCE_S, "connect_timeout_ms": 1000 * PATIENCE_S}
KINDS = pytest.mark.parametrize("kind", ["dspark", "torch"])


def serve(kind, *flags):
    return Worker("--drafter", f"{kind}:{VANILLA}", "--threads", 1, *flags, geometry=None)


def connect(worker, **options):
    client = dsparkd.Client(worker.endpoint(), **PATIENT, **options)
    client.wait_ready(PATIENCE_S)
    return client


def rows_for(client, count, seed=0):
    values = np.random.default_rng(seed).standard_normal((count, client.spec.geometry.row_bytes // 2), np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def caught_up(client, slots):
    """The results of the first round in which every slot drafts."""
    for _ in range(1000):
        drafts = client.draft_batch(slots, 5)
        if drafts.drafted.all():
            return drafts
        assert {dsparkd.OUTCOMES[outcome] for outcome in drafts.outcomes} <= {"drafted", "deferred"}
    raise AssertionError("they never caught up")


def alone(client, slot, rows):
    client.admit(slot)
    client.append(slot, 0, rows)
    drafts = caught_up(client, [slot])
    client.release(slot)
    return drafts


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("", (2048, 256, 2048)),
        ("--max-slots 32", (2048, 32, 4096)),
        ("--max-slots 256", (2048, 256, 2048)),
        ("--window 64", (64, 256, 2048)),
        ("--max-rows 300", (2048, 37, 300)),
        ("--max-rows 100", (2048, 12, 100)),
        ("--window 32768 --max-slots 64", (32768, 64, 2048)),
    ],
)
def test_a_checkpoints_default_sizes(flags, sizes):
    from dsparkd.torch_drafter import read_spec

    words = flags.split()
    with serve("dspark", *words) as worker:
        geometry = dsparkd.Spec.from_json(worker.ready["spec"]).geometry
    assert (geometry.window, geometry.max_slots, geometry.max_rows) == sizes
    options = {flag[2:].replace("-", "_"): int(value) for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert read_spec(str(VANILLA), **{"max_slots": geometry.max_slots, **options}).geometry == geometry


@KINDS
def test_a_smaller_window_is_accepted_unless_one_was_given(kind):
    with serve(kind, "--window", 40) as exact:
        with connect(exact) as client:
            rows = rows_for(client, 100)
            expected = alone(client, 0, rows)
        with pytest.raises(ConnectionError, match="window is 30 here and 40 on the worker"):
            connect(exact, window=30)
    with serve(kind) as worker, connect(worker, window=40) as client:
        drafts = alone(client, 0, rows)
    assert drafts.window_rows == 40 and np.allclose(drafts.confidences, expected.confidences, atol=1e-4)


@KINDS
def test_each_of_256_requests_gets_what_it_would_alone(kind):
    slots, lengths = np.arange(256), np.random.default_rng(1).integers(1, 150, 256)
    lengths[[0, 255]] = 1500, 2500
    with serve(kind, "--max-slots", 256) as worker, connect(worker, want_margins=True) as client:
        prompts = [rows_for(client, length, slot) for slot, length in enumerate(lengths)]
        for slot in slots:
            client.admit(slot)
        client.append_batch(np.concatenate(prompts), slots, 0, lengths)
        together = caught_up(client, slots)
        assert client.outcome_counts()["deferred"] > 0
        for slot in slots:
            client.release(slot)
        for slot in (0, 31, 32, 200, 255):
            expected = alone(client, 7, prompts[slot])
            assert together.window_rows[slot] == min(lengths[slot], 2048)
            assert np.allclose(together.margins[slot, 0], expected.margins[0, 0], atol=1e-3)
            assert together.ids[slot].tolist() == expected.ids[0].tolist()


def test_the_two_drafters_agree_on_a_long_window_that_slides():
    results = []
    for kind, max_rows in (("dspark", 4096), ("torch", 333)):
        with serve(kind, "--window", 3000, "--max-rows", max_rows) as worker, connect(worker) as client:
            rows = rows_for(client, 3300)
            client.admit(0)
            for start, end in ((0, 2950), (2950, 3300), (3200, 3210)):
                client.append(0, start, rows[start:end])
                results.append(caught_up(client, [0]))
    for native, pytorch in zip(results[:3], results[3:], strict=True):
        assert native.window_rows == pytorch.window_rows and np.array_equal(native.ids, pytorch.ids)
        assert np.allclose(native.confidences, pytorch.confidences, atol=1e-3)


@pytest.mark.release_only
@KINDS
def test_a_drafters_memory_follows_the_context_and_comes_back_at_a_release(kind):
    with serve(kind, "--window", 32768, "--max-slots", 64) as worker, connect(worker) as client:
        pid = worker.process.pid if kind == "dspark" else children.child_pid(worker)
        alone(client, 0, rows_for(client, 2000))
        before, slots = process.resident_kib(pid), np.arange(1, 64)
        for slot in slots:
            client.admit(slot)
            client.append(slot, 0, rows_for(client, 2000))
            while client.draft([dsparkd.Ask(slot)])[0].outcome != "stored":
                pass
        in_use = process.resident_kib(pid) - before
        for slot in slots:
            client.release(slot)
        alone(client, 0, rows_for(client, 1))
        assert in_use > 32 << 10 and process.resident_kib(pid) - before < in_use / 4


@pytest.mark.release_only
def test_a_clients_memory_follows_the_context_and_comes_back_at_a_release():
    def shared_mib():
        return process.status_field(f"/proc/{os.getpid()}", "RssShmem") / 1024

    geometry = dsparkd.Geometry(hidden=2560, taps=(1, 2, 3, 4, 5), window=32768, max_slots=256)
    before = shared_mib()
    with dsparkd.Client("tcp://127.0.0.1:1", dsparkd.Spec(geometry)) as client:
        assert shared_mib() - before < 1
        client.admit(200)
        client.append(200, 9000, np.ones((2048, geometry.row_bytes), np.uint8))
        assert 49 < shared_mib() - before < 52
        client.release(200)
        assert shared_mib() - before < 1


def test_a_child_that_knows_only_32_slots_is_refused_more():
    child = f"exec:{ROOT}/tests/child/plain_child.py"
    done = run("serve", "--listen=127.0.0.1:0", "--drafter", child, *SMALL.flags(), "--max-slots", 33)
    assert done.returncode == 1 and "does not support more than 32 slots" in done.stderr
