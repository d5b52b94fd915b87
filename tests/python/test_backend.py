"""`BackendDrafter`, against a backend that records its calls."""

from contextlib import contextmanager

import numpy as np
import pytest
from support import python_drafters as drafters
from support import sampled, wire
from support.monitor import get
from support.sampled import SampledSession
from support.worker import SMALL

import dsparkd

FIRST_ROW = wire.Entry(0, 1, 0, 1, 1)


class Backend:
    def __init__(self):
        self.calls, self.edit, self.well = [], lambda *results: results, True

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append((name, *arguments))

    def stage(self, slot, first_pos, rows):
        self.calls.append(("stage", slot, first_pos, rows.dtype, rows.shape, rows.tobytes()))

    def draft(self, reqs, count, want_margin):
        self.calls.append(("draft", described(reqs), count, want_margin))
        ids, confidences = self.results(reqs, count)
        return self.edit(ids, confidences, 3 * confidences if want_margin else None)

    def draft_sampled(self, reqs, count, keys, masks):
        self.calls.append(("draft_sampled", described(reqs), count, keys, masks))
        ids, confidences = self.results(reqs, count)
        support = ids[:, :, None] + np.arange(32, dtype=np.int32)
        return self.edit(ids, confidences, support, np.full(support.shape, 1 / 32, np.float32))

    def results(self, reqs, count):
        return np.array([[req[1]] * count for req in reqs], np.int32), np.full((len(reqs), count), 0.5, np.float32)

    def healthy(self):
        self.calls.append(("healthy",))
        return self.well

    def stats(self):
        return {"graphs": 3}

    def taken(self):
        calls, self.calls = self.calls, []
        return calls


def described(reqs):
    return [(slot, token, at, valid.read_lo(at), valid.positions(at), k) for slot, token, at, valid, k in reqs]


def adapted(backend):
    offers = {"offers_margins": True, "offers_sampling": True}
    return dsparkd.BackendDrafter(backend, drafters.geometry_of(), identity=drafters.IDENTITY, **offers)


@contextmanager
def session_with(drafter, kind=wire.Session):
    with dsparkd.Worker(drafter) as worker, kind(wire.connect(worker.endpoint), SMALL) as session:
        assert wire.frame_status(session.hello()) == wire.OK
        yield session


def test_a_greedy_session():
    backend, size = Backend(), SMALL.row_bytes
    rows = wire.filler("rows", 3 * size)
    with session_with(adapted(backend)) as session:
        assert backend.taken() == [("set_max_model_len", 327680)]

        entries = [wire.Entry(1, 1, 5, 1, 6, flags=0), wire.Entry(0, 1, 3, 2, 5, 42, n_out=2)]
        stored, drafted = session.step(entries, rows, wire.WANT_MARGIN)
        assert backend.taken() == [
            ("discard",),
            ("reset", 1),
            ("stage", 1, 5, np.uint8, (1, size), rows[:size]),
            ("reset", 0),
            ("stage", 0, 3, np.uint8, (2, size), rows[size:]),
            ("flush",),
            ("draft", [(0, 42, 5, 3, [3, 4], 2)], 4, True),
        ]
        assert (stored.ids, drafted.ids, drafted.margin) == ((0,) * 4, (42, 42, 0, 0), (1.5, 1.5, 0, 0))

        session.step([wire.Entry(0, 1, 0, 0, 2)])
        assert backend.taken() == [("discard",), ("flush",), ("draft", [(0, 7, 2, 2, [], 4)], 4, False)]
        session.step([wire.Entry(1, 1, 6, 1, 7, flags=0)])
        assert [call[0] for call in backend.taken()] == ["discard", "stage", "flush"]
        assert session.stats()["graphs"] == 3


def test_a_sampled_session():
    backend = Backend()
    seeds = [next(seed for seed in range(99) if sampled.key_of(7, slot, 1, seed) >> 63 == slot) for slot in (0, 1)]
    with session_with(adapted(backend), SampledSession) as session:
        entries = [FIRST_ROW, wire.Entry(1, 1, 0, 2, 2, 9)]
        greedy, drawn = session.sample(entries, [(seeds[0], 0), (seeds[1], 1)], step_id=11)
    keys = [(sampled.key_of(7, 0, 1, seeds[0]), 11, 1), (sampled.key_of(7, 1, 1, seeds[1]) - 2**64, 11, 2)]
    assert backend.calls[-1] == ("draft_sampled", [(0, 7, 1, 0, [0], 4), (1, 9, 2, 0, [0, 1], 4)], 4, keys, [0, 1])
    assert (greedy.q, drawn.q, drawn.support[0]) == ([(0,) * 32] * 4, [(1 / 32,) * 32] * 4, tuple(range(9, 41)))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda ids, *rest: (ids + 32, *rest), "a token has no probability"),
        (lambda ids, confidences, support, q: (ids, confidences, support, q / 2), "does not add up to 1"),
        (lambda ids, confidences, support, q: (ids, confidences, support, q / 3), "not a whole count"),
        (lambda ids, confidences, support, q: (ids, confidences, support, q * np.nan), "not a whole count"),
        (lambda ids, confidences, support, q: (ids, confidences, support[..., ::-1], q), "ascending"),
        (lambda ids, confidences, support, q: (ids, confidences, support + 490, q), "outside the vocabulary"),
        (lambda ids, *rest: (ids.astype(np.int64), *rest), "the ids must be int32, not int64"),
        (lambda ids, *rest: (ids[0], *rest), "the ids must have the shape (1, 4)"),
        (lambda ids, *rest: (ids.tolist(), *rest), "must be a NumPy array"),
    ],
)
def test_bad_results_are_never_sent(capfd, edit, reason):
    backend = Backend()
    backend.edit = edit
    with session_with(adapted(backend), SampledSession) as session:
        (got,) = session.sample([FIRST_ROW], [(1, 1)])
    assert (got.draft.status, got.mask, got.draft.ids) == (wire.ENTRY_INTERNAL, 0, (0,) * 4)
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize("well", [True, False])
def test_after_an_exception_it_asks_discards_and_resets(well):
    backend = Backend()
    backend.edit, backend.well = lambda *_: 1 / 0, well
    drafter = adapted(backend)
    with session_with(drafter) as session:
        assert session.step([FIRST_ROW])[0].status == wire.ENTRY_INTERNAL
    assert backend.calls[-3:] == [("healthy",), ("discard",), ("reset", 0)]
    assert drafter.healthy() == well


def test_a_backend_must_have_the_calls_of_its_modes():
    backend = Backend()
    backend.draft_sampled = None
    with pytest.raises(dsparkd.ConfigError, match="lacks draft_sampled"):
        adapted(backend)


def test_a_device_that_died_while_idle_shows_at_the_next_hello():
    def fail(_):
        raise RuntimeError("the device is gone")

    backend = Backend()
    with dsparkd.Worker(adapted(backend), metrics="127.0.0.1:0") as worker:
        backend.set_max_model_len, backend.well = fail, False
        with wire.Session(wire.connect(worker.endpoint), SMALL) as session:
            assert wire.frame_status(session.hello()) == wire.INTERNAL
        assert get(worker.metrics_port, "/healthz") == (503, "the drafter says that it is unhealthy\n")


def test_sampling_is_on_offer_if_the_backend_can_do_it():
    def spec(backend, **offers):
        return dsparkd.BackendDrafter(backend, drafters.geometry_of(), **offers).spec

    greedy = Backend()
    greedy.draft_sampled = None
    assert spec(Backend()).offers_sampling and not spec(Backend()).offers_margins
    assert not spec(Backend(), offers_sampling=False).offers_sampling and not spec(greedy).offers_sampling
