"""What holds for a Python drafter whether it runs in this process or as a child."""

import re
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from support import python_drafters as drafters
from support import sampled, transcripts, wire
from support.sampled import SampledSession
from support.worker import SMALL, Worker, eventually

import dsparkd


@pytest.fixture(params=["in process", "child"])
def host(request, capfd):
    """Serves a factory's drafter, and gives a link to it and a function that gives the log so far."""
    pieces = []

    def own_log():
        pieces.append(capfd.readouterr().err)
        return "".join(pieces)

    @contextmanager
    def serve(factory, shape=SMALL):
        if request.param == "child":
            worker = Worker("--drafter", f"python:{factory.__module__}:{factory.__name__}", geometry=shape)
            endpoint, log = worker.endpoint(), lambda: worker.log
        else:
            worker = dsparkd.Worker(factory(drafters.geometry_of(shape)))
            endpoint, log = worker.endpoint, own_log
        with worker, closing(wire.connect(endpoint)) as link:
            yield link, log

    return serve


@pytest.mark.parametrize("name", transcripts.NAMES)
def test_a_hash_function_passes_the_transcripts(host, name):
    shape, exchanges = transcripts.load(name)
    with host(drafters.hash_function_with_margins, shape) as (link, _):
        transcripts.replay(link, exchanges)


def test_a_hash_function_without_margins_gives_the_transcripts_drafts(host):
    shape, exchanges = transcripts.load("engine-small")
    compared = 0
    with host(drafters.hash_function, shape) as (link, _):
        for exchange in exchanges:
            reply, expected = link.call(transcripts.request_of(exchange)), bytes.fromhex(exchange["reply"])
            if wire.HEADER.unpack_from(expected)[2] == wire.STEP and wire.frame_status(expected) == wire.OK:
                assert wire.drafts(reply) == [replace(draft, margin=()) for draft in wire.drafts(expected)]
                compared += 1
    assert compared > 100


def test_a_bad_drafter_fails_the_entries_concerned_and_the_log_says_why(host):
    with host(drafters.Moody) as (link, log):
        session = wire.Session(link, SMALL)
        session.hello()
        for token, neighbour, logged in [
            (drafters.RAISE, wire.ENTRY_INTERNAL, r"Traceback(.|\n)*in misbehave(.|\n)*RuntimeError: as asked"),
            (drafters.EXIT, wire.ENTRY_INTERNAL, "SystemExit"),
            (drafters.NOT_A_NUMBER, wire.OK, "a confidence is outside"),
            (drafters.MINUS_ONE, wire.OK, "an id is outside the vocabulary"),
            (drafters.FAIL, wire.OK, "the drafter failed it"),
        ]:
            bad, other = session.step([wire.Entry(0, 1, 0, 1, 1, token), wire.Entry(1, 1, 0, 1, 1)])
            assert (bad.status, bad.ids, other.status) == (wire.ENTRY_INTERNAL, (0,) * 4, neighbour)
            eventually(lambda: re.search(logged, log()))  # noqa: B023
            assert session.step([wire.Entry(0, 1, 0, 1, 1)])[0].ids == (7,) * 4
        assert session.stats()["load"] == 0.5


def test_sampled_drafts_are_drawn_with_the_entrys_key(host):
    with host(drafters.Moody) as (link, _):
        session = SampledSession.on(link, SMALL)
        entries = [wire.Entry(slot, 2, 0, 3, 3, token) for slot, token in enumerate([50, 50, drafters.MINUS_ONE])]
        greedy, drawn, bad = session.sample(entries, [(9, 0), (-9, 1), (9, 1)], step_id=2**63 + 1)
    tickets = [sampled.ticket(sampled.key_of(session.id, 1, 2, -9), 2**63 + 1, 3 + j) for j in range(4)]
    assert drawn.draft.ids == tuple(map(sampled.token_for, tickets, drawn.support, drawn.q))
    assert (greedy.mask, greedy.draft.ids) == (0, (50,) * 4)
    assert (bad.mask, bad.draft.status, bad.q) == (0, wire.ENTRY_INTERNAL, [(0,) * 32] * 4)
