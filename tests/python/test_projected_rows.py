"""Sessions whose rows the engine has projected."""

import os
import signal
import socketserver
import struct
import threading
import zlib
from contextlib import closing

import numpy as np
import pytest
import torch
from support import model_cases as cases
from support import wire
from support.python_drafters import geometry_of
from support.streams import framed
from support.worker import PATIENCE_S, SMALL, Worker, eventually

import dsparkd

SPEC_OP, PROJECTION_OP, UNSUPPORTED_OP = 0x100, 0x101, 9
PATIENT = {"deadline_ms": 1000 * PATIENCE_S, "connect_timeout_ms": 1000 * PATIENCE_S}


def bits(values):
    return torch.tensor(values, dtype=torch.float32).bfloat16().view(torch.int16).numpy().view(np.uint16)


class Echo(dsparkd.Drafter):
    """Drafts the first value of its newest row, and whether that was projected. The projection makes it `gain`."""

    def __init__(self, geometry, gain=2):
        self.spec, self.gain = dsparkd.Spec(geometry, identity=bytes([gain]) * 32), gain

    def row_projection(self):
        hidden, width = self.spec.geometry.hidden, self.spec.geometry.row_bytes // 2
        matrix = bits(np.ones((hidden, width)))
        return dsparkd.Projection(matrix, np.full(hidden, self.gain, np.float32), 0) if self.gain else None

    def step(self, batch):
        for index, entry in enumerate(batch.entries):
            value = torch.from_numpy(batch.rows_of(entry)[-1, :2].copy()).view(torch.bfloat16)
            batch.ids[index, :2] = int(value), batch.projected


def from_file(geometry):
    with open(os.environ["GAIN_FILE"]) as file:
        return Echo(geometry, int(file.read()))


def connected(endpoint, **options):
    client = dsparkd.Client(endpoint, **PATIENT, **options)
    client.wait_ready(PATIENCE_S)
    return client


class Request:
    def __init__(self, client, slot=0):
        self.client, self.slot, self.end = client, slot, 0
        client.admit(slot)

    def round(self, count=1):
        self.client.append(self.slot, self.end, bits(np.full((count, self.client.spec.geometry.row_bytes // 2), 7)))
        self.end += count
        (drafts,) = self.client.draft([dsparkd.Ask(self.slot, 0)])
        return (*drafts.ids[:2].tolist(), drafts.window_rows) if drafts.outcome == "drafted" else None


@pytest.mark.parametrize("kind", ["dspark", "torch"])
@pytest.mark.parametrize("name", cases.NAMES)
def test_the_fixtures_give_equal_ids(name, kind):
    fixture = cases.Fixture(name)
    if kind == "torch":
        from dsparkd import torch_drafter

        served = dsparkd.Worker(torch_drafter.load(fixture.folder, target=fixture.target, window=40))
    else:
        served = Worker(f"--drafter=dspark:{fixture.folder}", *fixture.target_flags, geometry=fixture.geometry(40))
    with served as worker, connected(f"127.0.0.1:{worker.port}") as client:
        client.prefer_projected_rows(PATIENCE_S)
        assert (client.projection() is not None) == (len(client.spec.geometry.taps) > 1)
        for number, case in enumerate(fixture.cases_within(40)):
            rows = np.frombuffer(case.rows, np.uint16).reshape(case.n_rows, -1).copy()
            client.admit(0)
            client.append(0, case.first_pos, torch.from_numpy(rows.view(np.int16)) if number % 2 else rows)
            assert tuple(client.draft([dsparkd.Ask(0, case.anchor_token)])[0].ids) == case.ids, case.name
            client.release(0)


@pytest.mark.parametrize(
    ("name", "is_offered"),
    [
        ("specforge_eagle3", True),
        ("speculators_eagle3_sliding", True),
        ("specforge_eagle31", False),
        ("qwen35_mtp", False),
    ],
)
def test_the_native_drafter_offers_a_projection_where_it_gives_an_eagle_drafters_state(name, is_offered):
    fixture = cases.Fixture(name)
    with (
        Worker(f"--drafter=dspark:{fixture.folder}", *fixture.flags(), "--window=40", geometry=None) as worker,
        connected(worker.endpoint(), want_margins=True) as client,
    ):
        client.prefer_projected_rows(PATIENCE_S)
        assert (client.projection() is not None) == is_offered
        for case in fixture.cases_within(40):
            rows = np.frombuffer(case.rows, np.int32).reshape(case.n_rows, -1)
            client.admit(0)
            client.append(0, case.first_pos, rows[:, :-1].copy().view(np.uint16), tokens=rows[:, -1])
            (drafts,) = client.draft([dsparkd.Ask(0, case.anchor_token)])
            assert tuple(drafts.ids) == case.ids, case.name
            assert np.abs(drafts.margins - case.margins).max() < cases.BFLOAT16.margin, case.name
            client.release(0)


def test_a_child_gives_the_checkpoints_own_projection_on_the_wire():
    fixture = cases.Fixture("vanilla")
    with Worker(f"--drafter=torch:{fixture.folder}", geometry=fixture.geometry(40)) as worker:
        with worker.session() as session:
            assert session.hello()[44] & 2
        with closing(worker.connect()) as link:
            packed, heads = b"", set()
            while piece := link.call(wire.frame(PROJECTION_OP, 1, 0, struct.pack("<QQ", len(packed), 1001)))[32:]:
                heads.add(piece[:40])
                if len(piece) == 40:
                    break
                packed += piece[40:]
            assert len(link.call(wire.frame(PROJECTION_OP, 1, 0, b"\xff" * 16))) == 72
            assert wire.frame_status(link.call(wire.frame(PROJECTION_OP, 1, 0))) == wire.MALFORMED
    weights = fixture.weights
    epsilon = struct.pack("<f", fixture.config["rms_norm_eps"])
    assert packed == epsilon + weights["hidden_norm.weight"].array().tobytes() + weights["fc.weight"].data
    assert heads == {bytes.fromhex(fixture.geometry().identity) + struct.pack("<II", zlib.crc32(packed), 0)}


class WithoutSpec(socketserver.StreamRequestHandler):
    """Passes a connection on to the worker, which it makes look like one that does not know SPEC."""

    def handle(self):
        with closing(wire.StubLink("127.0.0.1", self.server.worker_port)) as link:
            while length := self.rfile.read(4):
                request = self.rfile.read(int.from_bytes(length, "little"))
                if int.from_bytes(request[6:8], "little") == SPEC_OP:
                    reply = link.call(request[:6] + b"\xff\x01" + request[8:])
                    reply = reply[:6] + request[6:8] + reply[8:]
                else:
                    reply = link.call(request)
                self.wfile.write(framed("tcp", reply))


def test_a_worker_with_the_capability_but_not_our_extensions_gets_whole_rows():
    drafter = Echo(geometry_of(SMALL))
    with dsparkd.Worker(drafter) as worker, socketserver.ThreadingTCPServer(("127.0.0.1", 0), WithoutSpec) as proxy:
        proxy.worker_port = worker.port
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        with connected(f"tcp://127.0.0.1:{proxy.server_address[1]}", spec=drafter.spec) as client:
            client.prefer_projected_rows(PATIENCE_S)
            drafts = Request(client).round()
        proxy.shutdown()
    assert drafts == (7, 0, 1)


def test_hash_refuses_them_and_a_client_that_prefers_them_sends_whole_rows():
    hello = bytearray(SMALL.hello())
    struct.pack_into("<II", hello, 40, 2, 2 * SMALL.hidden)
    with Worker() as worker, closing(worker.connect()) as link:
        assert wire.frame_status(link.call(wire.frame(wire.HELLO, 1, 1, bytes(hello)))) == wire.CONFIG_MISMATCH
        assert wire.frame_status(link.call(wire.frame(PROJECTION_OP, 1, 0, bytes(16)))) == UNSUPPORTED_OP
        with connected(worker.endpoint()) as client:
            client.prefer_projected_rows()
            assert client.projection() is None and Request(client).round()


@pytest.mark.parametrize("window", [8, 40_000], ids=["resident rings", "large rings"])
def test_new_weights_drop_the_windows_which_refill(tmp_path, window):
    gain = tmp_path / "gain"
    gain.write_text("2")
    env = {
        **os.environ,
        "GAIN_FILE": str(gain),
        "PYTHONPATH": f"{os.path.dirname(__file__)}:{os.environ['PYTHONPATH']}",
    }
    flags = ("--drafter=python:test_projected_rows:from_file", "--hidden=256", f"--window={window}")
    with Worker(*flags, geometry=None, env=env) as worker, connected(worker.endpoint()) as client:
        request, idle = Request(client), Request(client, 1)
        assert request.round(3) == idle.round(3) == (7, 0, 3)
        client.prefer_projected_rows(PATIENCE_S)
        assert [request.round(), request.round(2)] == [(2, 1, 1), (2, 1, 3)]
        assert client.draft([dsparkd.Ask(1, 0)])[0].outcome == "deferred"
        assert idle.round() == (2, 1, 1)

        # The same weights keep the windows, others drop them, and a drafter without a projection gets whole rows.
        for generation, (new_gain, expected) in enumerate([(2, (2, 1)), (3, (3, 1)), (0, (7, 0)), (5, (5, 1))], 2):
            gain.write_text(str(new_gain))
            worker.process.send_signal(signal.SIGHUP)
            worker.wait_for_log(f"ready: generation {generation}")
            assert client.draft([dsparkd.Ask(0, 0)])[0].outcome != "drafted"
            client.wait_ready(PATIENCE_S)
            assert request.round() == (*expected, 4 if new_gain == 2 else 1)
            assert client.spec.identity == bytes([new_gain]) * 32


def test_rows_of_an_old_projection_never_reach_new_weights():
    with dsparkd.Worker(Echo(geometry_of())) as worker:
        client = connected(worker.endpoint)
        client.prefer_projected_rows(PATIENCE_S)
        request = Request(client)
        assert request.round() == (2, 1, 1)
    with client, dsparkd.Worker(Echo(geometry_of(), 3), listen=f"127.0.0.1:{worker.port}") as successor:
        eventually(lambda: client.status().connected)
        client.append(0, 1, bits(np.full((1, SMALL.hidden), 2)))
        assert client.draft([dsparkd.Ask(0, 0)])[0].outcome == "disconnected"
        assert "another projection" in client.status().last_failure and successor.stats()["steps"] == 0


def test_engines_with_either_kind_of_rows_share_a_worker():
    geometry = dsparkd.Geometry(hidden=8, window=2000, max_slots=4, max_rows=2000)
    with dsparkd.Worker(Echo(geometry), max_engines=4) as worker:
        worker.inject(delay_ms=20)
        requests = [Request(connected(worker.endpoint)) for _ in range(4)]
        for request in requests[::2]:
            request.client.prefer_projected_rows(PATIENCE_S)
        for end, count in enumerate([1, 1, 1, 1500]):
            for request in requests:
                request.client.append(0, end, bits(np.full((count, 24), 7)))
                request.client.submit([dsparkd.Ask(0, 0)])
            assert [request.client.wait()[0].ids[:2].tolist() for request in requests] == [[2, 1], [7, 0]] * 2
        for request in requests:
            request.client.close()


def test_a_projection_of_the_wrong_size_is_refused():
    drafter = Echo(geometry_of())
    drafter.row_projection = lambda: dsparkd.Projection(bits(np.ones((8, 8))), np.ones(8, np.float32), 0)
    with pytest.raises(dsparkd.ConfigError, match="give 8 and 128"):
        dsparkd.Worker(drafter)
