"""`--drafter lookup`, with no other flag unless a test says so."""

import numpy as np
import pytest
from support.worker import PATIENCE_S, Worker, run

import dsparkd
from dsparkd import Ask

NO_GUESS = 2**24 - 1


@pytest.fixture(scope="module")
def worker():
    with Worker("--drafter=lookup", geometry=None) as served:
        yield served


def ready(worker, **options):
    client = dsparkd.Client(worker.endpoint(), deadline_ms=1000 * PATIENCE_S, **options)
    client.wait_ready(PATIENCE_S)
    client.admit(0)
    return client


def after(client, text, first_pos=0, **ask):
    client.append(0, first_pos, None, tokens=text[first_pos:-1])
    (drafts,) = client.draft([Ask(0, text[-1], **ask)])
    assert drafts.outcome == "drafted"
    return drafts


def guesses(drafts):
    assert ((drafts.ids == NO_GUESS) == (drafts.confidences == 0)).all()
    return drafts.ids[drafts.ids != NO_GUESS].tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param([*range(20), 2, 3, 4], [5, 6, 7, 8, 9, 10, 11], id="a quote"),
        pytest.param([1, 2, 3, 7, 0, 2, 3, 8, 1, 2, 3], [7, 0, 2, 3, 8, 1, 2], id="the longest match"),
        pytest.param(
            [0, 1, 2, 7, 0, 1, 2, 8, 0, 1, 2], [8, 0, 1, 2, 8, 0, 1], id="the newest of equals, which repeats"
        ),
        pytest.param([5, 5, 5, 5], [5] * 7, id="one token over and over"),
        pytest.param([0, 1, 2, 250_000, -1, 4, 0, 1, 2], [250_000], id="up to an image"),
        pytest.param([1, 2, 3, 4, 1, 2], [3], id="two tokens give one draft"),
        pytest.param([1, 2, 3, 4, 2], [], id="one token is no match"),
        pytest.param([1, 2], [], id="nothing earlier"),
    ],
)
def test_it_proposes_what_followed_before(worker, text, expected):
    with ready(worker) as client:
        assert guesses(after(client, text)) == expected


def plain_search(text, count):
    def length(last):
        return next((n for n in range(last + 1) if text[last - n] != text[-1 - n]), last + 1)

    longest, last = max((length(last), last) for last in range(len(text) - 1))
    return (text[last + 1 :] * count)[: count if longest > 2 else longest // 2]


def test_it_sees_just_the_window_through_rollbacks_and_around_its_ring(worker):
    chance, text, window = np.random.default_rng(0), [0], 50
    with ready(worker, window=window) as client:
        known = 0
        while len(text) < 17_000:
            kept = max(0, known - chance.integers(3))
            text[kept:] = chance.integers(5, size=chance.integers(20, window)).tolist()
            known = len(text) - 1
            drafts = after(client, text, kept)
            assert drafts.window_rows == min(known, window)
            assert guesses(drafts) == plain_search(text[-window - 1 :], 7)


def test_a_request_never_sees_anothers_text(worker):
    with ready(worker) as client:
        client.admit(1)
        client.append(1, 0, None, tokens=range(20))
        assert guesses(after(client, [*range(20), 3, 4])) != []
        client.release(0)
        client.admit(0)
        assert guesses(after(client, [3, 4])) == []


def test_a_longer_match_is_surer(worker):
    with ready(worker) as client:
        short, long = (after(client, [*range(30), *range(length)]).confidences for length in (3, 12))
    assert 0 < short[0] < short[-1] < long[0] < 1


@pytest.mark.parametrize("text", [[*range(20), 3, 4], [*range(900, 920), 903, 904], [1, 2]])
def test_a_sampled_draft_is_the_same_and_certain(worker, text):
    with ready(worker, sampled=True) as client:
        greedy, drawn = after(client, text), after(client, text, sample=True)
    assert drawn.ids.tolist() == greedy.ids.tolist() == drawn.support[drawn.q == 1].tolist()


def test_hammer_is_clean_at_sizes_that_are_given():
    with Worker("--drafter=lookup", "--window=64", "--max-slots=4", "--vocab-size=40", geometry=None) as small:
        result = run("hammer", small.endpoint(), "--skip=idle", "--rounds=5")
    assert result.returncode == 0, result.stdout + result.stderr
