"""What a HELLO may ask for, on the wire. A client that asks for nothing sees none of it."""

import json
import struct
from contextlib import closing
from dataclasses import replace

import pytest
from support import wire
from support.wire import Entry
from support.worker import SMALL, Worker, run

SPEC, HAS_RELEASES = 0x100, 0x100
MANY_SLOTS, RELEASES, KEPT_WINDOWS = 1, 2, 4
WIDE = replace(SMALL, max_slots=256)


@pytest.fixture(scope="module")
def worker():
    with Worker(geometry=WIDE) as served:
        yield served


def hello(session, extensions):
    body = bytearray(session.geometry.hello())
    struct.pack_into("<I", body, 76, extensions)
    return session.call(wire.HELLO, bytes(body))


def step_releasing(session, entry, slots):
    """The set of slots fills the padding behind one entry."""
    head = struct.pack("<QHHIII8x", 1, 1, HAS_RELEASES, entry.n_rows, SMALL.row_bytes, 128)
    table = head + entry.pack() + sum(1 << slot for slot in slots).to_bytes(32, "little")
    return wire.drafts(session.call(wire.STEP, table.ljust(128 + entry.n_rows * SMALL.row_bytes, b"\0")))[0]


def test_spec_needs_no_session_and_probe_prints_it(worker):
    with closing(worker.connect()) as link:
        assert json.loads(link.call(wire.frame(SPEC, 0, 0))[32:])["spec"] == worker.ready["spec"]
    assert json.loads(run("probe", worker.endpoint(), "--json").stdout)["spec"] == worker.ready["spec"]
    assert "max_slots        256" in run("probe", worker.endpoint()).stdout


def test_a_plain_session_has_32_slots_and_the_deployed_reply(worker):
    with wire.Session(worker.connect(), WIDE, 1) as session:
        assert wire.frame_status(session.hello()) == wire.CONFIG_MISMATCH
        session.geometry = SMALL
        reply = session.hello()
        assert len(reply) == 160 and struct.unpack_from("<I", reply, 36) == (32,)
        assert session.step([Entry(31, 1, 0, 1, 1)])[0].status == wire.OK
        assert wire.frame_status(session.link.call(session.step_message([Entry(32, 1, 0, 1, 1)]))) == wire.MALFORMED


def test_a_hello_is_told_what_was_granted_and_whether_the_windows_are_kept(worker):
    with wire.Session(worker.connect(), WIDE, 2) as session:
        for kept in (0, 1):
            assert hello(session, 0xFF00_0007)[160:] == struct.pack("<II", MANY_SLOTS | RELEASES | KEPT_WINDOWS, kept)
        assert session.step([Entry(255, 1, 0, 1, 1)])[0].status == wire.OK


@pytest.mark.parametrize(("extensions", "rows_left"), [(RELEASES, 1), (0, 5)])
def test_a_step_releases_slots_only_in_a_session_that_asked(worker, extensions, rows_left):
    with wire.Session(worker.connect(), SMALL, 10 + extensions) as session:
        hello(session, extensions)
        session.step([Entry(0, 1, 0, 4, 4), Entry(1, 1, 0, 4, 4)])
        assert step_releasing(session, Entry(1, 1, 4, 1, 5), [0, 200]).window_rows == 5
        assert session.step([Entry(0, 1, 4, 1, 5)])[0].window_rows == rows_left


def test_the_log_names_every_field_of_a_refused_hello(worker):
    with wire.Session(worker.connect(), replace(SMALL, num_spec=9, vocab_size=600, identity="00" * 32)) as session:
        assert wire.frame_status(session.hello()) == wire.IDENTITY_MISMATCH
    worker.wait_for_log("its identity is 00.*; it has 9 for num_spec.*; it has 600 for vocab_size")
