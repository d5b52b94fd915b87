"""What an engine tells of its drafts. tests/vllm_plugin/test_monitoring.py has them in a real Prometheus."""

import os
import socket

from support.toy_engine import NUM_SPEC, ToyEngine, prompt_of


def test_drafts_are_counted_by_position_and_the_totals_outlast_the_log_line(client, drafter):
    engine = ToyEngine(client)
    engine.add(0, prompt_of(5, 1))
    for _ in range(4):
        engine.step()
    first = engine.finish()
    assert first.verified_by_position == first.accepted_by_position == [3] * NUM_SPEC
    assert f"gain: about {first.undrafted_ms / first.decode_ms:.2f}x" in first.line(client.status())

    drafter.is_useless = True
    engine.core.set_drafts(1)
    for _ in range(3):
        engine.step()
    second, total = engine.finish(), engine.core.total_figures()
    assert (second.verified_by_position, second.accepted_by_position) == ([3, 1, 1], [1, 1, 1])
    assert (total.verified_by_position, total.accepted_by_position) == ([6, 4, 4], [4, 4, 4])
    assert total.outcomes == {"drafted": 7}


def test_an_engine_is_named_after_its_host_and_process(client):
    assert client.worker_stats()["engines"][0]["name"] == f"{socket.gethostname()}:{os.getpid()}"[-48:]
