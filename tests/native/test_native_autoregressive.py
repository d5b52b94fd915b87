"""EAGLE-3 and the dense MTP head under `dspark:`, through the wire."""

import struct
from dataclasses import replace
from functools import cache

import pytest
from support import model_cases as cases
from support import wire
from support.worker import Worker

fixture_of = cache(cases.Fixture)
# One with a sliding layer, one with two layers, and the MTP head.
EACH_SHAPE = ["speculators_eagle3_sliding", "speculators_eagle31", "qwen35_mtp"]


def serve(fixture, *flags, window=40, threads=2):
    flags += (f"--drafter=dspark:{fixture.folder}", f"--threads={threads}", *fixture.target_flags)
    return Worker(*flags, geometry=fixture.geometry(window))


@pytest.mark.parametrize(
    ("name", "window"), [setup for setup in cases.FAMILY_SETUPS if setup[0] in cases.NATIVE_FAMILY_NAMES]
)
def test_every_case_matches_the_reference(name, window):
    with serve(fixture_of(name), window=window) as worker, worker.session() as session:
        for check in cases.CHECKS:
            check(session, fixture_of(name))


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("name", EACH_SHAPE)
def test_a_result_depends_on_neither_the_batch_the_threads_nor_the_rounds_before(name, weights):
    fixture = fixture_of(name)
    rounds = max(fixture.sequences(40), key=len)
    with serve(fixture, f"--weights={weights}", threads=1) as worker, worker.session() as session:
        alone = [cases.step(session, case.request(0))[0] for case in rounds]
    with serve(fixture, f"--weights={weights}", threads=3) as worker, worker.session() as session:
        for case, expected in zip(rounds, alone, strict=True):
            requests = rounds[0].request(0), case.request(1, fresh=case is rounds[0])
            assert list(cases.step(session, *requests)) == [alone[0], expected]


@pytest.mark.parametrize("name", EACH_SHAPE)
def test_no_rows_and_rows_without_a_token_still_get_drafts(name):
    fixture = fixture_of(name)
    case, size = fixture.cases[0], fixture.geometry().row_bytes
    entry, rows = case.request(0)

    def with_tokens(token):
        return b"".join(rows[at : at + size - 4] + struct.pack("<i", token) for at in range(0, len(rows), size))

    with serve(fixture) as worker, worker.session() as session:
        images = [cases.step(session, (entry, with_tokens(token)))[0] for token in (-1, 2**31 - 1)]
        (empty,) = cases.step(
            session, (replace(entry, n_rows=0, anchor_pos=case.first_pos, flags=wire.NEED_DRAFT), b"")
        )
        case.check(*cases.step(session, case.request(0)))
    assert images[0] == images[1] and min(images[0].confidence) > 0
    assert empty.window_rows == 0 and min(empty.confidence) > 0
