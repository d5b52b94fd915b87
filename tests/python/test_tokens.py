"""Rows that carry their token ids."""

from dataclasses import replace

import numpy as np
import pytest
from support import python_drafters as drafters
from support import wire
from support.worker import PATIENCE_S, SMALL, Worker, run

import dsparkd
from dsparkd import Ask

ROWS = np.random.default_rng(1).integers(0, 2**14, (20, len(SMALL.taps) * SMALL.hidden), dtype=np.uint16)
TOKENS = np.random.default_rng(2).integers(0, SMALL.vocab_size, 20)
PATIENT = {"deadline_ms": 1000 * PATIENCE_S}
TAPS = pytest.mark.parametrize("taps", ["1,2", "none"])


def serve(taps, *flags):
    shape = [taps if word == "1,2" else word for word in SMALL.flags()]
    return Worker(*shape, "--reads-tokens", *flags, geometry=None)


def ready(endpoint, **options):
    client = dsparkd.Client(endpoint, **PATIENT, **options)
    client.wait_ready(PATIENCE_S)
    for slot in (0, 1):
        client.admit(slot)
    return client


@TAPS
def test_each_row_reaches_the_drafter_with_its_token_also_after_a_rollback(taps):
    def expected(begin, end, tokens):
        states = [ROWS[at].tobytes() if taps != "none" else b"" for at in range(end)]
        window = [(at, states[at] + np.int32(tokens[at]).tobytes()) for at in range(begin, end)]
        return wire.hash_drafts(window, 3, end, SMALL.num_spec, SMALL.vocab_size)[0]

    with serve(taps) as worker, ready(worker.endpoint()) as client:
        client.append(0, 0, ROWS, tokens=TOKENS)
        client.append_batch(ROWS, [1], 0, 5, tokens=TOKENS.tolist())
        drafts = client.draft_batch([0, 1], 3)
        assert drafts.ids.tolist() == [expected(12, 20, TOKENS), expected(0, 5, TOKENS)]
        client.append(1, 4, None if taps == "none" else ROWS[4:6], tokens=[7, 8])
        assert client.draft([Ask(1, 3)])[0].ids.tolist() == expected(0, 6, [*TOKENS[:4], 7, 8])


@TAPS
def test_a_child_drafter_finds_them_in_its_batch(taps):
    with serve(taps, "--drafter=python:support.python_drafters:LastTokens") as worker, ready(worker.endpoint()) as c:
        c.append_batch(ROWS, [0, 1], 0, [4, 6], tokens=TOKENS)
        assert c.draft_batch([0, 1], 3).ids.tolist() == [TOKENS[:4].tolist(), TOKENS[6:10].tolist()]


def test_projected_rows_keep_their_tokens():
    class Projecting(drafters.LastTokens):
        def row_projection(self):
            return dsparkd.Projection(np.full((8, 16), 0x3C00, np.uint16), np.ones(8, np.float32), 1e-6)

        def step(self, batch):
            assert batch.projected and batch.rows.shape == (4, 16)
            super().step(batch)

    drafter = Projecting(replace(drafters.geometry_of(), reads_tokens=True))
    with dsparkd.Worker(drafter) as worker, ready(worker.endpoint) as client:
        client.prefer_projected_rows(PATIENCE_S)
        client.append(0, 0, ROWS[:4], tokens=TOKENS[:4])
        assert client.draft([Ask(0, 3)])[0].ids.tolist() == TOKENS[:4].tolist()


@pytest.mark.parametrize("tokens", [None, TOKENS[:3], TOKENS / 2, TOKENS + 2**40, TOKENS[None]])
def test_missing_or_wrong_tokens_are_refused(tokens):
    with serve("1,2") as worker, ready(worker.endpoint()) as client:
        with pytest.raises(dsparkd.UsageError, match=r"token id"):
            client.append(0, 0, ROWS, tokens=tokens)
        with pytest.raises(dsparkd.UsageError, match=r"token id"):
            client.append_batch(ROWS, [0], 0, 20, tokens=tokens)


def test_tokens_that_nobody_reads_do_no_harm():
    with Worker() as worker, ready(worker.endpoint()) as client:
        client.append(0, 0, ROWS, tokens=TOKENS)
        client.append(1, 0, ROWS)
        with_tokens, without = client.draft([Ask(0, 3), Ask(1, 3)])
    assert with_tokens.outcome == "drafted" and with_tokens.ids.tolist() == without.ids.tolist()


def test_a_client_whose_spec_has_no_tokens_is_told_why_it_is_refused():
    with (
        serve("1,2") as worker,
        dsparkd.Client(worker.endpoint(), dsparkd.fetch_spec(worker.endpoint()), reads_tokens=False) as client,
        pytest.raises(ConnectionError, match="reads_tokens is false here and true on the worker"),
    ):
        client.wait_ready(PATIENCE_S)


@TAPS
def test_hammer_is_clean(taps):
    with serve(taps) as worker:
        assert run("hammer", worker.endpoint(), "--expect=hash", "--skip=idle", "--rounds=5").returncode == 0
