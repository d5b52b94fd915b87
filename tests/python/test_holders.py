"""Who gets the only session of a worker, and a client that nobody calls."""

import json
import subprocess
import sys

import pytest
from support.fleet import Engine
from support.monitor import scrape
from support.worker import PATIENCE_S, Worker, eventually, run

import dsparkd

TOOLS = [("probe", "--hello"), ("bench", "--rounds=3"), ("hammer", "--rounds=1")]


def test_a_second_client_says_why_it_waits_and_gets_in_when_the_first_leaves():
    with Worker() as worker:
        with Engine(worker.endpoint()) as engine:
            second = dsparkd.Client(worker.endpoint())
            eventually(lambda: "waits for another engine to leave" in second.status().detail)
            assert all(engine.round() for _ in range(60))
        with second:
            second.wait_ready(PATIENCE_S)
    assert "takes the session" not in worker.log


def test_a_client_that_closes_leaves_its_place_at_once():
    with Worker("--metrics=127.0.0.1:0") as worker:
        for _ in range(3):
            with Engine(worker.endpoint(), connect_timeout_ms=1000 * PATIENCE_S) as engine:
                assert engine.round()
        assert scrape(worker.ready["metrics_port"])["dsparkd_engines_turned_away_total"] == 0


def test_an_engine_that_was_killed_makes_way_for_its_successor():
    script = "import dsparkd, os, sys; c = dsparkd.Client(sys.argv[1]); c.wait_ready(60); os._exit(0)"
    with Worker() as worker:
        subprocess.run([sys.executable, "-c", script, worker.endpoint()], check=True)
        with Engine(worker.endpoint()) as engine:
            assert engine.round()


def test_a_client_that_is_told_to_takes_over_and_the_evicted_one_does_not_fight_back():
    with Worker() as worker, Engine(worker.endpoint()) as first, Engine(worker.endpoint(), take_over=True) as second:
        eventually(lambda: not first.round() and "waits for another engine" in first.client.status().detail)
        assert all(second.round() for _ in range(60))


def test_a_client_without_extensions_still_takes_over():
    with Worker() as worker, Engine(worker.endpoint()) as engine, worker.session():
        assert not engine.round()


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool[0])
def test_a_tool_leaves_a_live_engine_alone_unless_told_otherwise(tool):
    with Worker() as worker, Engine(worker.endpoint()) as engine:
        refused = run(*tool, worker.endpoint(), "--json", "--timeout-ms=1500")
        assert refused.returncode == 1 and "waits for another engine" in json.loads(refused.stdout)["error"]
        assert engine.round()
        assert run(*tool, worker.endpoint(), "--take-over").returncode == 0


def test_an_idle_client_reconnects_by_itself_each_time():
    with Worker() as first, Engine(first.endpoint()) as engine:
        assert engine.round()
        first.kill()
        with Worker(port=first.port) as second:
            second.wait_for_log("began a greedy session")
        with Worker(port=first.port) as third:
            third.wait_for_log("began a greedy session")
            engine.draft_on(third)
