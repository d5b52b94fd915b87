"""RDMA with a key, and with several engines."""

import json
from dataclasses import replace

import pytest
from support.rdma import GEOMETRY, HOST, SCHEMES, run_tool, start_worker
from support.worker import Worker


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_a_peer_with_the_key_is_served(scheme, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name * 64)
    with start_worker("--key-file", tmp_path / "a") as worker:
        for flags in ((), ("--key-file", tmp_path / "b")):
            assert run_tool("probe", worker.endpoint(scheme), "--count=1", *flags).returncode == 1
        assert " connected" not in worker.log
        assert (
            run_tool("probe", worker.endpoint(scheme), "--hello", "--count=1", "--key-file", tmp_path / "a").returncode
            == 0
        )


def test_with_a_key_a_bare_endpoint_keeps_the_rows_inside_tls(tmp_path):
    (tmp_path / "key").write_text("a" * 64)
    with start_worker("--key-file", tmp_path / "key") as worker:
        # With `bind`, it leaves shared memory alone.
        done = run_tool("probe", f"{HOST}:{worker.port}?bind={HOST}", "--key-file", tmp_path / "key", "--count=1")
    assert done.stdout.splitlines()[0] == worker.endpoint("o1tcp")


def test_two_engines_share_a_worker():
    shape = replace(GEOMETRY, hidden=8, max_rows=128)
    with Worker("--max-engines=2", geometry=shape, host=HOST) as worker:
        flags = ("--engines=2", "--rounds=2", "--skip=idle", "--expect=hash", "--json")
        report = run_tool("hammer", worker.endpoint("rdma"), *flags, geometry=replace(shape, max_slots=2))
    assert json.loads(report.stdout)["verdict"] == "clean"
