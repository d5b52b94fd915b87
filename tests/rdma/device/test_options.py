"""The worker's RDMA flags, the endpoint's options and the tools."""

import json
import os
from dataclasses import replace

import pytest
from support.rdma import (
    DEVICE,
    GEOMETRY,
    GID_INDEX,
    HOST,
    SCHEMES,
    Engine,
    refusal_to_start,
    run_tool,
    schemes_of,
    start_worker,
)
from support.worker import run


def test_one_port_serves_every_scheme(worker):
    assert schemes_of(worker) == ["tcp", "o1tcp", "o1rdma", "rdma"]


def test_auto_serves_tcp_where_the_address_has_no_device():
    with start_worker(host="127.0.0.1") as worker:
        assert schemes_of(worker) == ["tcp", "o1tcp"]
    assert "serving TCP only on 127.0.0.1" in worker.log
    assert DEVICE not in worker.log


@pytest.mark.parametrize(
    ("host", "flags", "cause"),
    [
        ("127.0.0.1", ["--rdma", "require"], "is in no RoCE v2 GID"),
        (HOST, ["--rdma-device", "absent0"], f"is on {DEVICE}, not on absent0"),
        (HOST, ["--gid-index", 200], f"has GID index {GID_INDEX}, not 200"),
    ],
)
def test_what_was_asked_for_and_cannot_be_had_is_refused_with_the_table(host, flags, cause):
    message = refusal_to_start(*flags, host=host)
    assert cause in message
    assert f"{DEVICE} port 1 (up) GID {GID_INDEX}: RoCE v2 {HOST}" in message


def test_allow_holds_for_rdma():
    with start_worker("--allow", "127.0.0.1") as worker:
        assert "it is in no allowed network" in run_tool("probe", worker.endpoint("rdma")).stderr
        assert run_tool("probe", worker.endpoint("o1rdma")).returncode == 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_endpoint_option(worker, scheme):
    options = f"?bind={HOST}&dev={DEVICE}&gid={GID_INDEX}&tclass=0&max_req=65536&max_resp=4096"
    with Engine(worker.endpoint(scheme) + options) as engine:
        engine.wait_for_link(scheme)
        engine.draft(3, rows=GEOMETRY.window)


@pytest.mark.parametrize(
    ("scheme", "option", "cause"),
    [
        ("o1rdma", "dev=absent0", f"is on {DEVICE}, not on absent0"),
        ("o1rdma", "gid=200", f"has GID index {GID_INDEX}, not 200"),
        ("o1rdma", "max_req=99999999", "exceed this worker's 16777216"),
        ("rdma", "dev=absent0", f"is through {DEVICE}, not absent0"),
        ("rdma", "max_resp=99999", "exceed this worker's 16777216 and 65536"),
    ],
)
def test_a_wrong_endpoint_option_is_named(worker, scheme, option, cause):
    done = run_tool("probe", f"{worker.endpoint(scheme)}?{option}")
    assert done.returncode == 1
    assert cause in done.stderr


@pytest.mark.parametrize("prefix", ["o1rdma://", "rdma://", ""])
@pytest.mark.parametrize(
    "command",
    ["probe --count 5 --hello", "bench --rounds 3 --warmup 1", "hammer --expect hash --rounds 6 --idle-seconds 0.05"],
    ids=lambda command: command.split()[0],
)
def test_the_tools(worker, command, prefix):
    tool, *flags = command.split()
    # Naming the address to send from keeps a bare endpoint off shared memory.
    done = run_tool(tool, f"{prefix}{HOST}:{worker.port}?bind={HOST}", *flags, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["endpoint"] == f"{prefix or 'rdma://'}{HOST}:{worker.port}"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bench_reads_the_devices_path_and_retries(worker, scheme):
    report = json.loads(run_tool("bench", worker.endpoint(scheme), "--shapes=1x1", "--rounds=3", "--json").stdout)
    assert (report["transport"], report["port"]) == (scheme, 1)
    assert report["mtu_bytes"] in (1024, 2048, 4096)
    counters = os.listdir(f"/sys/class/infiniband/{report['device']}/ports/1/hw_counters")
    assert {"completer_retry_err", "duplicate_request"} <= set(report["retries"]) < set(counters)
    assert "sent_pkts" not in report["retries"]


def test_more_slots_than_the_device_can_gather_from():
    geometry = replace(GEOMETRY, hidden=8, window=8, max_slots=32)
    with start_worker(geometry=geometry) as worker:
        for scheme in SCHEMES:
            flags = ["--expect", "hash", "--rounds", 2, "--skip", "idle"]
            done = run_tool("hammer", worker.endpoint(scheme), *flags, geometry=geometry)
            assert done.returncode == 0, done.stdout + done.stderr


def test_doctor_finds_the_device_and_the_gid():
    done = run("doctor", HOST, "--max-connections", 2, "--json")
    findings = {finding["subject"]: finding for finding in json.loads(done.stdout)}
    assert done.returncode == 0, findings
    assert findings["devices"]["verdict"] == findings["address"]["verdict"] == "ok"
    assert f"GID {GID_INDEX} of {DEVICE}" in findings["address"]["detail"]
