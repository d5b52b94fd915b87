import re
from contextlib import ExitStack

import pytest
from support import process, wire
from support.monitor import METRICS, get, scrape
from support.streams import dial
from support.worker import DATA, PATIENCE_S, ROOT, Worker, eventually, run


@pytest.fixture
def worker():
    with Worker(*METRICS) as worker:
        yield worker


@pytest.fixture
def port(worker):
    return worker.ready["metrics_port"]


def test_the_pages(port):
    assert get(port, "/healthz") == get(port, "/readyz?verbose=1") == (200, "ok\n")
    assert get(port, "/metrics", "HEAD") == (200, "")
    assert get(port, "/metrics", "POST")[0] == 405
    assert get(port, "/") == (404, "there are /metrics, /healthz and /readyz\n")


def test_counters_agree_with_stats_and_failures_have_reasons(worker, port):
    with worker.session() as engine:
        engine.step([wire.Entry(0, 5, 0, 3, 3)])
        engine.step([wire.Entry(0, 4, 0, 1, 1), wire.Entry(1, 1, 0, 1, 9)])
        engine.call(wire.STEP, b"short")
        engine.link.call(wire.frame(wire.STATS, 1, 99))
        stats, samples = engine.stats(), scrape(port)
    failures = {name.split('"')[1]: value for name, value in samples.items() if name.startswith("dsparkd_failures")}
    assert {reason for reason, count in failures.items() if count} == {
        "stale_generation",
        "bad_entries",
        "malformed_steps",
        "no_session",
    }
    assert failures == {reason: stats[reason] for reason in failures}
    assert [samples[f"dsparkd_{name}_total"] for name in ("steps", "step_frames", "rows")] == [2, 3, 5]


def test_accepted_length_is_the_mean_of_the_rounds_that_verified_drafts(worker, port):
    with worker.session() as engine:
        engine.step([wire.Entry(0, 1, 0, 8, 8)])
        assert scrape(port)["dsparkd_accepted_length"] == 0
        engine.step([wire.Entry(0, 1, 8, 1, 9, k_window=4)])
        engine.step([wire.Entry(0, 1, 9, 4, 13, k_window=4)])
        assert scrape(port)["dsparkd_accepted_length"] == 2.5
        engine.step([wire.Entry(0, 1, 13, 2, 15, k_window=2)])
        stats, samples = engine.stats(), scrape(port)
    for kind, counts in {"verified": [3, 3, 2, 2], "accepted": [2, 1, 1, 0]}.items():
        assert stats[f"{kind}_by_position"] == counts
        assert [samples[f'dsparkd_position_{kind}_total{{position="{at}"}}'] for at in range(1, 5)] == counts


def test_each_engine_has_its_own_acceptance():
    with (
        Worker(*METRICS, "--max-engines=2", "--max-slots=8") as worker,
        worker.session() as one,
        worker.session(session_id=8) as two,
    ):
        for engine, rows in ((one, 1), (two, 4)):
            engine.step([wire.Entry(0, 1, 0, 8, 8)])
            engine.step([wire.Entry(0, 1, 8, rows, 8 + rows, k_window=4)])
        samples = scrape(worker.ready["metrics_port"])
    for series, counts in {"verified_rounds": [1, 1], "accepted_drafts": [0, 3]}.items():
        assert [count for name, count in samples.items() if name.startswith(f"dsparkd_engine_{series}")] == counts


def test_it_names_its_version_and_its_weights():
    checkpoint = f"--drafter=dspark:{DATA / 'checkpoints' / 'vanilla'}"
    with Worker(*METRICS, checkpoint, "--weights=int8", geometry=None) as worker:
        samples = scrape(worker.ready["metrics_port"])
    version, identity = run("--version").stdout.split()[1], worker.ready["spec"]["identity"]
    assert samples[f'dsparkd_info{{version="{version}",identity="{identity}",weights="int8"}}'] == 1


def test_the_histogram_is_cumulative_and_in_seconds():
    with Worker(*METRICS, "--inject", "delay=10") as worker, worker.session() as engine:
        for _ in range(3):
            engine.step([wire.Entry(0, 1, 0, 1, 1)])
        samples = scrape(worker.ready["metrics_port"])
    buckets = {float(name.split('"')[1]): count for name, count in samples.items() if "step_seconds_bucket" in name}
    assert list(buckets.values()) == sorted(buckets.values())
    assert buckets[0.008192] == 0
    assert buckets[16.777216] == buckets[float("inf")] == samples["dsparkd_step_seconds_count"] == 3
    assert 0.03 <= samples["dsparkd_step_seconds_sum"] < PATIENCE_S


@pytest.mark.parametrize("scheme", ["tcp", "o1tcp", "shm"])
def test_the_transport_in_use_is_the_engines(worker, port, scheme):
    def in_use():
        return [name.split('"')[1] for name, value in scrape(port).items() if "engine_connected" in name and value]

    assert in_use() == []
    with worker.session(scheme):
        assert in_use() == [scheme]
    eventually(lambda: in_use() == [])


def test_scraping_does_not_wake_the_data_thread(worker, port):
    data_thread = process.thread(worker.process.pid, "dspark-data")
    eventually(lambda: "S (sleeping)" in (data_thread / "status").read_text())

    def wakes_during_scrapes():
        before = process.status_field(data_thread, "voluntary_ctxt_switches")
        for _ in range(20):
            scrape(port)
            get(port, "/readyz")
        return process.status_field(data_thread, "voluntary_ctxt_switches") - before

    # The first may see the last of the thread's start.
    assert 0 in (wakes_during_scrapes() for _ in range(3))


def test_silent_peers_hold_up_no_probe_and_take_few_descriptors(worker, port):
    before = process.descriptors(worker.process.pid)
    with ExitStack() as stack:
        silent = [stack.enter_context(dial(port)) for _ in range(200)]
        silent[-1].sendall(b"GET /heal")
        assert get(port, "/healthz")[0] == 200
        assert process.descriptors(worker.process.pid) <= before + 32
        # It was still waiting when the probe was answered.
        silent[-1].sendall(b"thz HTTP/1.0\n\n")
        assert silent[-1].recv(4096).startswith(b"HTTP/1.1 200 OK\r\n")


@pytest.mark.parametrize("request_bytes", [b"\n\n", b"GET\n\n", b"\xff\0\r\n\r\n", b"GET /" + b"a" * 20_000])
def test_what_is_no_request_gets_no_page(port, request_bytes):
    with dial(port) as peer:
        peer.sendall(request_bytes)
        try:
            answer = peer.recv(4096)
        except ConnectionResetError:
            answer = b""
    assert answer[:10] in (b"", b"HTTP/1.1 4")
    assert get(port, "/healthz")[0] == 200


def test_a_port_in_use_is_named(port):
    result = run("serve", "--listen", "127.0.0.1:0", "--metrics", f"127.0.0.1:{port}")
    assert result.returncode == 1
    assert f"metrics on 127.0.0.1:{port}: Address already in use" in result.stderr


def test_a_clients_name_stays_text(worker, port):
    name = b'"}\\\n\x1b[2Jerror: \xff{}%s'.ljust(48, b"x")
    with wire.Session(worker.connect(), worker.geometry) as engine:
        hello = worker.geometry.hello()[:144] + name
        assert wire.frame_status(engine.call(wire.HELLO, hello[:80] + bytes(32) + hello[112:])) != wire.OK
        assert wire.frame_status(engine.call(wire.HELLO, hello)) == wire.OK
        assert engine.stats()["new_sessions"] == scrape(port)["dsparkd_new_sessions_total"] == 1
    worker.wait_for_log(r'"\\x22}\\x5c\\x0a\\x1b\[2Jerror: \\xff{}%sx+"', count=2)
    assert all(line.isascii() and line.isprintable() for line in worker.log.split("\n"))


def test_the_alert_rules_use_only_what_is_exported(port):
    rules, exported = (ROOT / "deploy" / "alerts.yml").read_text(), get(port, "/metrics")[1]
    names = set(re.findall(r"dsparkd_(?!plugin_)\w+", rules))
    assert names
    assert names <= set(re.findall(r"^\w+", exported, re.MULTILINE))
    for label, values in re.findall(r'(reason|transport)[=!]~"(.*?)"', rules):
        assert all(f'{label}="{value}"' in exported for value in values.split("|"))
