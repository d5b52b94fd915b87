"""The client's batch path, and a client that asks the worker for its spec."""

import socket

import numpy as np
import pytest
import torch
from support import wire
from support.worker import PATIENCE_S, SMALL, Worker, eventually

import dsparkd
from dsparkd import _rows

SHAPE = wire.Geometry(**{**vars(SMALL), "max_slots": 256, "max_rows": 2048})
ROWS = np.random.default_rng(2).integers(0, 2**14, (2048, SHAPE.row_bytes // 2), dtype=np.uint16)
PATIENT = {"deadline_ms": 1000 * PATIENCE_S, "connect_timeout_ms": 1000 * PATIENCE_S}


@pytest.fixture(scope="module")
def worker():
    with Worker(geometry=SHAPE) as served:
        yield served


def connect(worker, **options):
    client = dsparkd.Client(f"{worker.host}:{worker.port}", **PATIENT, **options)
    client.wait_ready(PATIENCE_S)
    return client


def hash_ids(first_pos, rows, token):
    window = [(first_pos + index, row.tobytes()) for index, row in enumerate(rows)][-SHAPE.window :]
    return wire.hash_drafts(window, token, first_pos + len(rows), SHAPE.num_spec, SHAPE.vocab_size)[0]


@pytest.mark.parametrize("as_given", [np.asarray, lambda rows: torch.from_numpy(rows).view(torch.bfloat16)])
def test_256_requests_of_any_length_in_one_call(worker, as_given):
    chance = np.random.default_rng(3)
    slots, counts, first_pos = chance.permutation(256), chance.integers(1, 12, 256), chance.integers(0, 99, 256)
    with connect(worker, want_margins=True) as client:
        for slot in slots:
            client.admit(slot)
        client.append_batch(as_given(ROWS), slots, first_pos, counts)
        drafts = client.draft_batch(slots, slots + 1)
        assert client.outcome_counts() == {**dict.fromkeys(dsparkd.OUTCOMES, 0), "drafted": 256}
    assert drafts.drafted.all() and np.array_equal(drafts.window_rows, np.minimum(counts, SHAPE.window))
    assert np.array_equal(drafts.margins, drafts.confidences) and drafts.q.size == 0
    for index, rows in enumerate(np.split(ROWS, np.cumsum(counts))[:-1]):
        assert drafts.ids[index].tolist() == hash_ids(first_pos[index], rows, slots[index] + 1)


def test_rows_can_be_picked_out_and_asks_can_store_or_sample(worker):
    with connect(worker, sampled=True) as client:
        for slot in range(3):
            client.admit(slot)
        client.append_batch(ROWS, [0, 1, 2], 0, [2, 3, 1], first_rows=[10, 0, 20])
        drafts = client.draft_batch([0, 1, 2], [5, -1, 5], wanted=[2, 0, 0], sample=[False, False, True], seeds=7)
    assert [dsparkd.OUTCOMES[outcome] for outcome in drafts.outcomes] == ["drafted", "stored", "drafted"]
    assert drafts.ids[:2].tolist() == [[*hash_ids(0, ROWS[10:12], 5)[:2], 0, 0], [0] * 4]
    assert drafts.q.sum(axis=2).tolist() == [[0] * 4, [0] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (([0, 9], 4, 1), "slot 9 is free"),
        (([0, 0], 4, 1), "twice"),
        (([0, 1], [4, 6], 1), "leave a gap"),
        (([0, 1], 4, [1, 5000]), "but there are 2048"),
        (([0, 1], 4, [1, -1]), "row_counts has -1"),
        (([0, 1], [4.0, 4.0], 1), "first_pos is float64"),
        (([0, 1], [4, 4, 4], 1), "give 2 whole numbers"),
    ],
)
def test_a_wrong_batch_appends_nothing(worker, arguments, complaint):
    with connect(worker) as client:
        for slot in (0, 1):
            client.admit(slot)
        client.append_batch(ROWS, [0, 1], 0, 4)
        before = client.draft_batch([0, 1], 3).ids
        with pytest.raises(dsparkd.UsageError, match=complaint):
            client.append_batch(ROWS, *arguments)
        assert np.array_equal(client.draft_batch([0, 1], 3).ids, before)


def test_the_staging_buffer_is_reused_and_grows_with_what_comes():
    staging, tensor = _rows.Staging(), torch.from_numpy(ROWS).view(torch.bfloat16)
    first = staging.to_host(tensor[:10, ::2])
    assert first.tobytes() == ROWS[:10, ::2].tobytes()
    assert np.shares_memory(first, staging.to_host(tensor[:5]))
    assert staging.to_host(tensor).tobytes() == ROWS.tobytes()


def test_the_spec_comes_from_the_worker_without_taking_its_session(worker):
    with connect(worker, max_slots=3, hidden=SHAPE.hidden) as client:
        spec = dsparkd.fetch_spec(worker.endpoint(), PATIENCE_S)
        assert spec == dsparkd.Spec.from_json(worker.ready["spec"])
        assert (client.spec.identity, client.spec.geometry.max_slots) == (spec.identity, 3)
        assert client.worker_stats() is not None


def test_every_given_field_that_differs_is_named(worker):
    with pytest.raises(ConnectionError) as refusal:
        connect(worker, hidden=9, window=4, max_rows=4096, max_slots=1)
    assert str(refusal.value).endswith(
        "hidden is 9 here and 8 on the worker; window is 4 here and 8 on the worker; "
        "max_rows is 4096 here and 2048 on the worker"
    )


def test_a_client_that_starts_before_its_worker_gets_the_spec_later():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        client = dsparkd.Client(f"tcp://127.0.0.1:{port}")
        with pytest.raises(ConnectionError):
            dsparkd.fetch_spec(f"tcp://127.0.0.1:{port}", 0.1)
        eventually(lambda: "is the worker running there" in client.status().detail)
        with pytest.raises(dsparkd.UsageError, match=r"has no spec.*wait until it is ready"):
            client.admit(0)
    with client, Worker(port=port):
        client.wait_ready(PATIENCE_S)
        assert client.spec.geometry.window == SMALL.window
