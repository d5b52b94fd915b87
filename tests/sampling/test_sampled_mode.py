import zlib
from collections import Counter
from dataclasses import replace

import pytest
from support import sampled, wire
from support.sampled import SampledSession
from support.worker import SMALL, Worker

GEOMETRY = replace(SMALL, num_spec=5)
NO_Q = [(0,) * 32] * 5


@pytest.fixture(scope="module")
def worker():
    with Worker(geometry=GEOMETRY) as running:
        yield running


@pytest.fixture
def session(worker, request):
    """Its id is the same on every run, since it seeds the draws."""
    with SampledSession.on(worker.connect(), GEOMETRY, zlib.crc32(request.node.name.encode())) as opened:
        yield opened


def entry(slot=0, **changes):
    return replace(wire.Entry(slot, 1, 0, 2, 2), **changes)


def greedy_ids(session):
    window = [(0, session.row()), (1, session.row())]
    return tuple(wire.hash_drafts(window, 7, 2, GEOMETRY.num_spec, GEOMETRY.vocab_size)[0])


@pytest.mark.parametrize(
    ("session_id", "slot", "generation", "seed", "step_id", "anchor_pos", "tickets"),
    [
        (1, 0, 1, 42, 1, 128, [9708352, 2826337, 6809639, 7102073, 14228237]),
        (0xDEADBEEF, 3, 0xFFFFFFFF, -1, 2**32 + 7, 327679, [16755085, 16624257, 7708299, 4269732, 16520042]),
    ],
)
def test_the_vectors_tickets_pick_the_tokens(worker, session_id, slot, generation, seed, step_id, anchor_pos, tickets):
    key = sampled.key_of(session_id, slot, generation, seed)
    assert [sampled.ticket(key, step_id, anchor_pos + j) for j in range(5)] == tickets
    with SampledSession.on(worker.connect(), GEOMETRY, session_id) as session:
        for anchor_token in range(20):
            asked = wire.Entry(slot, generation, anchor_pos - 1, 1, anchor_pos, anchor_token)
            (got,) = session.sample([asked], [(seed, 1)], step_id)
            assert got.draft.ids == tuple(map(sampled.token_for, tickets, got.support, got.q))


@pytest.mark.parametrize(("count", "frame_bytes"), [(1, 1416), (2, 2748), (3, 4080), (4, 5412)])
def test_replies_have_the_stated_size_and_whole_distributions(session, count, frame_bytes):
    reply = session.send([entry(slot) for slot in range(count)], [(5, 1)] * count)
    assert len(reply) == frame_bytes
    for got in sampled.parse(reply):
        assert got.mask == 1
        for support, q in zip(got.support, got.q, strict=True):
            assert list(support) == sorted(set(support))
            assert sum(q) == 1 and all((share * 2**24).is_integer() for share in q)


def test_tokens_follow_q(session):
    rounds, tokens = 2500, Counter()
    for step_id in range(rounds):
        replies = session.sample([entry(slot) for slot in range(4)], [(3, 1)] * 4, step_id)
        tokens.update(got.draft.ids[0] for got in replies)
    expected = {token: 4 * rounds * share for token, share in zip(replies[0].support[0], replies[0].q[0], strict=True)}
    assert set(tokens) <= set(expected) and min(expected.values()) > 5
    # The 0.001 and 0.999 quantiles at 31 degrees of freedom.
    assert 12.2 < sum((tokens[token] - count) ** 2 / count for token, count in expected.items()) < 61.1


def test_only_a_drafted_entry_with_mask_1_has_a_distribution(session):
    entries = [entry(0, anchor_token=-1), entry(1, flags=0), entry(2), entry(3)]
    refused, stored, greedy, drawn = session.sample(entries, [(1, 1), (1, 1), (1, 0), (1, 1)])
    assert (refused.draft.status, stored.draft.status) == (wire.BAD_ENTRY, wire.OK)
    assert [(got.mask, got.q) for got in (refused, stored, greedy)] == [(0, NO_Q)] * 3
    assert refused.draft.ids == stored.draft.ids == (0,) * 5
    assert greedy.draft.ids == greedy_ids(session)
    tickets = [sampled.ticket(sampled.key_of(session.id, 3, 1, 1), 1, 2 + j) for j in range(5)]
    assert (drawn.mask, drawn.draft.ids) == (1, tuple(map(sampled.token_for, tickets, drawn.support, drawn.q)))


@pytest.mark.parametrize(
    ("n_out", "mask", "flags"),
    [(0, 1, 0), (0, 1, wire.SAMPLED | wire.WANT_MARGIN), (0, 2, wire.SAMPLED), (3, 1, wire.SAMPLED)],
    ids=["not flagged", "margins", "mask 2", "fewer positions"],
)
def test_a_step_that_breaks_the_modes_rules_is_malformed(session, n_out, mask, flags):
    assert wire.frame_status(session.send([entry(n_out=n_out)], [(1, mask)], flags=flags)) == wire.MALFORMED
    assert session.sample([entry(n_out=5)], [(1, 1)])[0].draft.status == wire.OK


def test_each_hello_chooses_the_mode(session):
    session.sample([entry()], [(1, 1)])
    assert wire.frame_status(wire.Session.hello(session)) == wire.OK
    assert wire.frame_status(session.send([entry()], [(1, 1)])) == wire.MALFORMED
    assert session.step([entry(n_rows=0)])[0].ids == greedy_ids(session)


def test_a_vocabulary_under_32_is_not_sampled():
    tiny = replace(SMALL, vocab_size=31, noise_token=0)
    with Worker(geometry=tiny) as worker, SampledSession(worker.connect(), tiny) as session:
        assert wire.frame_status(session.hello()) == wire.CONFIG_MISMATCH


def test_the_null_drafter_sends_a_distribution_too():
    with Worker("--drafter", "null", geometry=GEOMETRY) as worker, SampledSession.on(worker.connect(), GEOMETRY) as s:
        (got,) = s.sample([entry()], [(1, 1)])
        assert (got.draft.status, got.draft.ids, got.q[0][0]) == (wire.OK, (0,) * 5, 1)
