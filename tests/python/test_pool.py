"""The client with several workers, workers that change, and a drafter that several engines share."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from support import needs, wire
from support.children import child_pid, has_ended
from support.fleet import Engine
from support.monitor import get
from support.python_drafters import geometry_of
from support.sampled import SampledSession
from support.worker import PATIENCE_S, SMALL, Worker, eventually

import dsparkd
from dsparkd.plugin import start
from dsparkd.plugin.options import Options

OTHER_WEIGHTS = replace(SMALL, identity="cd" * 32)


def endpoints(*workers):
    return [worker.endpoint() for worker in workers]


def in_use_first(engine, *workers):
    return sorted(workers, key=engine.is_on, reverse=True)


def test_clients_spread_and_take_no_session_from_each_other():
    with Worker() as one, Worker("--max-engines=2") as two, ExitStack() as stack:
        engines = [stack.enter_context(Engine(endpoints(one, two), str(n), max_slots=2)) for n in range(3)]
        with dsparkd.Client(endpoints(one, two), max_slots=2) as surplus:
            eventually(lambda: "full" in surplus.status().detail)
            assert not surplus.status().disabled
        assert all(engine.round() for engine in engines * 10)
        assert sum(engine.is_on(two) for engine in engines) == 2
    assert "takes the session" not in one.log


def test_a_client_that_names_no_number_gets_an_equal_share():
    with Worker("--max-engines=2") as worker, Engine(worker.endpoint()) as engine:
        assert engine.client.spec.geometry.max_slots == dsparkd.fetch_spec(worker.endpoint()).geometry.max_slots == 2


@pytest.mark.parametrize("trouble", [signal.SIGKILL, signal.SIGSTOP])
def test_it_moves_with_its_window_when_a_worker_dies_or_freezes(trouble):
    with Worker() as one, Worker(geometry=OTHER_WEIGHTS) as two, Engine(endpoints(one, two), deadline_ms=200) as engine:
        first, second = in_use_first(engine, one, two)
        engine.draft_on(first)
        first.process.send_signal(trouble)
        engine.draft_on(second)
        first.kill()


def test_it_leaves_a_worker_that_stays_too_slow():
    with (
        dsparkd.Worker(dsparkd.FunctionDrafter(lambda *_: ([0] * 4, [0.0] * 4), geometry_of())) as slow,
        Worker() as good,
    ):
        slow.inject(delay_ms=100)
        with (
            good.session() as holder,
            Engine([slow.endpoint, good.endpoint()], deadline_ms=50, bulk_deadline_ms=50) as engine,
        ):
            holder.link.close()
            engine.draft_on(good)
    assert engine.outcomes["timeout"] > 0


def test_sigterm_drains():
    flags = ("--metrics=127.0.0.1:0", f"--drain-s={PATIENCE_S}")
    with Worker(*flags) as one, Worker(*flags) as two, Engine(endpoints(one, two)) as engine:
        first, second = in_use_first(engine, one, two)
        engine.draft_on(first)
        first.process.terminate()
        eventually(lambda: get(first.ready["metrics_port"], "/readyz") == (503, "the worker is draining\n"))
        assert engine.round() and first.wait() == 0
        engine.draft_on(second)


def test_a_mismatched_worker_disables_only_itself():
    with Worker(geometry=OTHER_WEIGHTS) as wrong, Worker("--max-engines=4") as right:
        for _ in range(4):  # It tries them in a random order.
            with Engine(endpoints(wrong, right), identity=bytes.fromhex(SMALL.identity), max_slots=1) as engine:
                engine.draft_on(right)


@pytest.mark.parametrize("pinned", [False, True])
def test_new_weights_are_followed_unless_the_identity_is_given_and_then_a_rollback_heals(pinned):
    options = {"identity": bytes.fromhex(SMALL.identity)} if pinned else {}
    with Worker() as first, Engine(first.endpoint(), **options) as engine:
        engine.draft_on(first)
        first.kill()
        with Worker(geometry=OTHER_WEIGHTS, port=first.port) as upgraded:
            if not pinned:
                return engine.draft_on(upgraded)
            eventually(lambda: not engine.round() and engine.outcomes["disabled"])
        with Worker(port=first.port) as rolled_back:
            return engine.draft_on(rolled_back)


def test_a_reload_beside_serves_meanwhile_and_keeps_the_old_child_if_it_fails(tmp_path):
    (tmp_path / "gated.py").write_text(f"""
from support.python_drafters import hash_function
def make(geometry):
    assert open({str(tmp_path / "gate")!r}).read() == "go"
    return hash_function(geometry)
""")
    gate, env = tmp_path / "gate", {**os.environ, "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    gate.write_text("go")
    with (
        Worker("--drafter=python:gated:make", "--reload=beside", env=env) as worker,
        Engine(worker.endpoint()) as engine,
    ):
        gate.unlink()
        os.mkfifo(gate)
        for verdict, outcome in (("no", "the old one stays"), ("go", "ready: generation 3")):
            worker.process.send_signal(signal.SIGHUP)
            with gate.open("w") as loading:
                assert engine.round()
                loading.write(verdict)
            worker.wait_for_log(outcome)
        eventually(lambda: has_ended(child_pid(worker)))
        engine.draft_on(worker)

        worker.process.send_signal(signal.SIGHUP)
        with gate.open("w") as loading:
            os.kill(child_pid(worker, 3), signal.SIGKILL)
            worker.wait_for_log("the old drafter has failed while the new one loads")
            loading.write("go")
        engine.draft_on(worker)


def test_a_key_with_rounds_that_the_background_thread_sends(tmp_path):
    (tmp_path / "key").write_text("5" * 64)
    drafter = dsparkd.FunctionDrafter(
        lambda window, *_: ([sum(window[-1][1]) % 500] * 5, [0.0] * 5), dsparkd.Geometry()
    )
    with (
        dsparkd.Worker(drafter, key_file=tmp_path / "key") as worker,
        dsparkd.Client(worker.endpoint, key_file=tmp_path / "key", deadline_ms=1000 * PATIENCE_S) as client,
    ):
        client.wait_ready(PATIENCE_S)
        client.admit(0)
        for count in (128, 1, 77):
            rows = np.random.default_rng(count).integers(256, size=(count, 30720), dtype=np.uint8)
            client.append(0, 0, rows)
            client.submit([dsparkd.Ask(0, 7)])
            assert eventually(client.poll)[0].ids[0] == rows[-1].sum() % 500


class Recording(dsparkd.Drafter):
    """Holds its first step, so that the others pile up. It raises for a batch that has the token 13."""

    def __init__(self, reads_step_ids):
        self.spec = dsparkd.Spec(replace(geometry_of(), window=512, max_rows=512), offers_sampling=True)
        self.reads_step_ids, self.batches = reads_step_ids, []
        self.entered, self.go = threading.Event(), threading.Event()

    def step(self, batch):
        self.entered.set()
        assert self.go.wait(PATIENCE_S)
        self.batches.append([(entry.anchor_token, entry.row_count, entry.step_id) for entry in batch.entries])
        if any(entry.anchor_token == 13 for entry in batch.entries):
            raise ValueError("unlucky")


def pile_up(drafter, asks, **options):
    """Each ask is a token and a number of rows, from an engine of its own. Gives their outcomes."""
    with dsparkd.Worker(drafter, max_engines=4) as worker, ExitStack() as stack:
        clients = [
            stack.enter_context(dsparkd.Client(worker.endpoint, deadline_ms=1000 * PATIENCE_S, **options)) for _ in asks
        ]
        for client in clients:
            client.wait_ready(PATIENCE_S)
            client.admit(0)
        for client, (_, rows) in zip(clients, asks, strict=True):
            client.append(0, 0, np.zeros((rows, SMALL.row_bytes), np.uint8))
        for client, (token, _) in zip(clients, asks, strict=True):
            client.submit([dsparkd.Ask(0, token)])
            assert drafter.entered.wait(PATIENCE_S)
        eventually(lambda: unread_requests(worker.port) == len(asks) - 1)
        drafter.go.set()
        return [client.wait()[0].outcome for client in clients]


def unread_requests(port):
    with open("/proc/net/tcp") as table:
        sockets = [line.split() for line in table][1:]
    return sum(each[1].endswith(f":{port:04X}") and int(each[4].split(":")[1], 16) > 0 for each in sockets)


def test_a_batch_that_one_engine_spoils_is_run_again_for_each():
    drafter = Recording(reads_step_ids=False)
    assert pile_up(drafter, [(1, 1), (2, 1), (13, 1), (4, 1)]) == ["drafted", "drafted", "worker_error", "drafted"]
    assert [len(batch) for batch in drafter.batches] == [1, 3, 1, 1, 1]


def test_a_prompt_is_stored_in_pieces_and_its_newest_row_comes_with_its_drafts():
    drafter = Recording(reads_step_ids=False)
    assert pile_up(drafter, [(1, 1), (2, 400), (3, 1)]) == ["drafted"] * 3
    entries = [entry for batch in drafter.batches for entry in batch]
    assert len(entries) > 3 and sum(rows for _, rows, _ in entries) == 402
    assert all(rows > 0 for _, rows, _ in entries)


def test_seeded_steps_are_merged_whatever_the_drafter_reads():
    drafter = Recording(reads_step_ids=False)
    pile_up(drafter, [(1, 1), (2, 1), (3, 1)], sampled=True)
    assert [len(batch) for batch in drafter.batches] == [1, 2]


@pytest.mark.parametrize(("reads_step_ids", "sizes"), [(True, [1, 2]), (False, [1, 1, 1])])
def test_sampled_steps_of_plain_sessions_are_merged_only_if_each_keeps_its_step_id(reads_step_ids, sizes):
    drafter, shape = Recording(reads_step_ids), replace(SMALL, window=512, max_slots=1, identity="00" * 32)
    with dsparkd.Worker(drafter, max_engines=4) as worker, ThreadPoolExecutor(3) as threads, ExitStack() as stack:
        sessions = [stack.enter_context(SampledSession.on(wire.connect(worker.endpoint), shape, n)) for n in (1, 2, 3)]
        replies = []
        for session in sessions:
            replies.append(threads.submit(session.send, [wire.Entry(0, 1, 0, 1, 1)], [(0, 0)], session.id))
            assert drafter.entered.wait(PATIENCE_S)
        eventually(lambda: unread_requests(worker.port) == 2)
        drafter.go.set()
        assert [wire.frame_status(reply.result()) for reply in replies] == [wire.OK] * 3
    assert [len(batch) for batch in drafter.batches] == sizes
    assert {step_id for batch in drafter.batches for _, _, step_id in batch} == {1, 2, 3}


def test_the_vllm_options_reach_a_pool_with_a_key_and_follow_its_weights(tmp_path):
    key = tmp_path / "key"
    key.write_text("5" * 64)
    flags = (f"--key-file={key}", "--max-engines=2")
    with Worker(*flags) as one, Worker(*flags, geometry=OTHER_WEIGHTS) as two:
        options = Options.parse({"endpoint": endpoints(one, two), "key_file": str(key)})
        known = start.find_spec(options, start.SavedSpec(tmp_path, "a model", options.endpoint))
        one.kill()
        with start.connect(options, known, max_requests=8, max_model_len=100, sampled=False) as client:
            assert client.status().detail == two.endpoint() and client.spec.geometry.max_slots == 2


DUAL_STACK = """
import sys
import dsparkd
from support.python_drafters import hash_function, geometry_of
drafter = hash_function(geometry_of())
with dsparkd.Worker(drafter, listen=sys.argv[1] + ":18620", allow=["::/0", "0.0.0.0/0"]):
    with dsparkd.Client("two:18620") as client:
        client.wait_ready(10)
    with dsparkd.Client("one:18620") as client:
        client.wait_ready(10)
        assert "://one:18620" in client.status().detail, "it was taken for two workers"
"""


@pytest.mark.parametrize("address", ["192.0.2.1", "[2001:db8::1]"])
def test_a_name_with_both_kinds_of_address_reaches_workers_in_either_family(address, tmp_path):
    """In a network of its own, which has only a loopback interface."""
    needs.ipv6_loopback()
    (tmp_path / "hosts").write_text("192.0.2.1 one two\n2001:db8::1 one two\n192.0.2.2 two\n2001:db8::2 two\n")
    script = """mount --bind "$0" /etc/hosts; ip link set lo up
        for n in 1 2; do ip address add 192.0.2.$n/32 dev lo; ip address add 2001:db8::$n/128 dev lo nodad; done
        RESOLV_MULTI=on exec "$@" """
    alone = [*needs.mount_namespace(), "--net", "sh", "-ec", script, tmp_path / "hosts"]
    subprocess.run([*alone, sys.executable, "-c", DUAL_STACK, address], timeout=PATIENCE_S, check=True)


def test_a_list_of_endpoints_has_a_bound():
    with pytest.raises(dsparkd.ConfigError, match="over 1024 endpoints"):
        dsparkd.Client(["127.0.0.1:1"] * 1025)
