"""The binding of the client. tests/client has the library's own behaviour."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from support import python_drafters as drafters
from support import wire
from support.worker import PATIENCE_S, SMALL, eventually

import dsparkd
from dsparkd import Ask

GEOMETRY = drafters.geometry_of()
ROWS = np.random.default_rng(1).integers(0, 2**14, (20, len(SMALL.taps), SMALL.hidden), dtype=np.uint16)
PATIENT = {"deadline_ms": 1000 * PATIENCE_S, "connect_timeout_ms": 1000 * PATIENCE_S}


@contextmanager
def connected(drafter, **options):
    """The drafter needs the GIL, so no round ends unless the client gives it up."""
    with (
        dsparkd.Worker(drafter) as worker,
        dsparkd.Client(worker.endpoint, worker.spec, **PATIENT, **options) as client,
    ):
        client.wait_ready(PATIENCE_S)
        client.admit(0)
        yield worker, client


@pytest.fixture
def client():
    with connected(drafters.hash_function_with_margins(GEOMETRY), want_margins=True) as (_, opened):
        yield opened


def expected_ids(begin, end, rows=ROWS):
    window = [(position, rows[position].tobytes()) for position in range(begin, end)]
    return wire.hash_drafts(window, 3, end, SMALL.num_spec, SMALL.vocab_size)[0]


def test_a_spec_from_a_later_release_is_read_without_the_keys_that_are_new():
    spec = dsparkd.Spec(dsparkd.Geometry(hidden=8), max_model_len=99)
    fields = spec.to_json()
    later = {**fields, "added": {"x": 1}, "geometry": {**fields["geometry"], "added": [2]}}
    assert dsparkd.Spec.from_json(later) == spec


def test_a_request_from_prefill_to_release(client):
    client.append(0, 0, ROWS[:12])
    (stored,) = client.draft([Ask(0)])
    assert (stored.outcome, stored.ids.size) == ("stored", 0)

    client.append(0, np.int64(12), ROWS[12:14].view(np.uint8).reshape(2, -1))
    (first,) = client.draft([Ask(0, np.int32(3))])
    client.append(0, 14, np.asfortranarray(ROWS[14:16]))
    client.submit([Ask(0, 3, wanted=2, verified=4)])
    (second,) = client.wait()
    assert (first.outcome, first.window_rows, first.ids.tolist()) == ("drafted", 8, expected_ids(6, 14))
    assert first.margins.tolist() == first.confidences.tolist() and first.q.shape == (0, 32)
    assert second.ids.tolist() == expected_ids(8, 16)[:2]

    assert client.resume(0, 15) == (True, 15)
    client.submit([Ask(0, 3)])
    assert eventually(client.poll)[0].ids.tolist() == expected_ids(8, 15)
    client.release(0)
    assert client.worker_stats()["accepted_drafts"] == 1


@pytest.mark.parametrize("count", [0, 1, 8, 16])
def test_append_takes_what_append_batch_takes(client, count):
    client.admit(1)
    for slot in (0, 1):
        client.append(slot, 0, ROWS[:4])
    client.draft([Ask(0, 3), Ask(1, 3)])
    client.append(0, 4, ROWS[4 : 4 + count])
    client.append_batch(ROWS[4:], [1], 4, count)
    expected = expected_ids(max(0, count - 4), 4 + count)
    assert [drafts.ids.tolist() for drafts in client.draft([Ask(0, 3), Ask(1, 3)])] == [expected] * 2


def test_a_seeded_draw_depends_on_the_seed_and_the_position_alone():
    def draw(client, slot, seed, end=20):
        client.release(slot)
        client.admit(slot)
        client.append(slot, 0, ROWS[:end])
        return tuple(client.draft([Ask(slot, 50, sample=True, seed=seed)])[0].ids)

    seeded, unseeded = [], []
    for _ in range(2):
        with connected(drafters.Moody(GEOMETRY), sampled=True) as (_, client):
            client.admit(1)
            seeded += [draw(client, slot, 7) for slot in (0, 1, 0)]
            unseeded += [draw(client, slot, None) for slot in (0, 1, 0)]
            assert draw(client, 0, 8) != seeded[0] and draw(client, 1, 7, end=19)[1:] == seeded[0][:-1]
    assert len(set(seeded)) == 1 and len(set(unseeded)) > 4


def test_rows_may_be_tensors(client):
    import torch

    rows = torch.from_numpy(ROWS.view(np.int16)).view(torch.bfloat16).requires_grad_()
    client.append(0, 0, rows[::2])
    assert client.draft([Ask(0, torch.tensor(3))])[0].ids.tolist() == expected_ids(2, 10, ROWS[::2])
    with pytest.raises(dsparkd.UsageError, match="give bfloat16"):
        client.append(0, 10, rows.half())


def test_sampled_drafts_come_with_their_distributions():
    with connected(drafters.Moody(GEOMETRY), sampled=True) as (_, client):
        client.append(0, 0, ROWS)
        (drafts,) = client.draft([Ask(0, 50, sample=True, seed=-1)])
    assert drafts.q.sum(axis=1).tolist() == [1] * 4
    assert (drafts.q[drafts.support == drafts.ids[:, None]] > 0).tolist() == [True] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.admit(0), "in use"),
        (lambda client: client.admit(-1), "slot is -1"),
        (lambda client: client.append(0, 0, ROWS.astype(np.float16)), "give bfloat16"),
        (lambda client: client.append(0, 0, ROWS[:, :1]), "32 bytes to a row"),
        (lambda client: client.append(0, 0, ROWS[0].ravel()), "32 bytes to a row"),
        (lambda client: client.append(0, -1, ROWS), "first_pos is -1"),
        (lambda client: client.append(0, 0, ROWS.tobytes()), "give a NumPy array"),
        (lambda client: client.draft([Ask(0, 3, wanted=256)]), "wanted is 256"),
        (lambda client: client.draft([Ask(0, 3.5)]), "anchor_token is 3.5"),
        (lambda client: client.draft([]), "at least one ask"),
    ],
)
def test_a_wrong_call_changes_nothing(client, call, message):
    client.append(0, 0, ROWS[:4])
    with pytest.raises(dsparkd.UsageError, match=message):
        call(client)
    assert client.draft([Ask(0, 3)])[0].ids.tolist() == expected_ids(0, 4)


def test_trouble_is_an_outcome():
    with connected(drafters.Moody(GEOMETRY)) as (worker, client):
        client.append(0, 0, ROWS)
        assert client.draft([Ask(0, drafters.RAISE)])[0].outcome == "worker_error"
        worker.inject(delay_ms=1000 * PATIENCE_S)
        client.set_deadlines(1, 1)
        assert client.draft([Ask(0, 3)])[0].outcome == "timeout"
        assert client.status().last_failure


def test_wait_ready_says_why_not():
    with dsparkd.Worker(drafters.Moody(GEOMETRY)) as worker:
        with dsparkd.Client(worker.endpoint, replace(worker.spec, identity=bytes(32))) as client:
            with pytest.raises(ConnectionError, match="identity"):
                client.wait_ready(PATIENCE_S)
            assert client.status().disabled
        with pytest.raises(dsparkd.UsageError, match="closed"):
            client.admit(0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client = dsparkd.Client(f"tcp://127.0.0.1:{deaf.getsockname()[1]}", worker.spec)
        with client, pytest.raises(ConnectionError):
            client.wait_ready(0.15)


def test_a_second_thread_is_refused_while_one_waits():
    arrived, go_on = threading.Event(), threading.Event()
    with connected(drafters.Moody(GEOMETRY)) as (worker, client), ThreadPoolExecutor(1) as pool:
        worker.inject(on_entry=lambda _: (arrived.set(), go_on.wait(PATIENCE_S)))
        client.append(0, 0, ROWS)
        waiting = pool.submit(client.draft, [Ask(0, 3)])
        assert arrived.wait(PATIENCE_S)
        with pytest.raises(dsparkd.UsageError, match="another thread"):
            client.close()
        go_on.set()
        assert waiting.result()[0].outcome == "drafted"


def test_the_interpreter_exits_while_a_daemon_thread_waits():
    script = """
import contextlib, dsparkd, socket, threading
mute, waited = socket.create_server(("127.0.0.1", 0)), threading.Event()
client = dsparkd.Client(f"tcp://127.0.0.1:{mute.getsockname()[1]}", dsparkd.Spec(dsparkd.Geometry(hidden=8)))
def wait():
    while True:
        with contextlib.suppress(ConnectionError):
            client.wait_ready(0.001)
        waited.set()
threading.Thread(target=wait, daemon=True).start()
waited.wait()
"""
    subprocess.run([sys.executable, "-c", script], timeout=PATIENCE_S, check=True)
