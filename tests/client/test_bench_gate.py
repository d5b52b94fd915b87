"""bench as a gate: its pace, its baseline and its records."""

import datetime
import json
import os
from xml.etree import ElementTree

import pytest
from support.worker import PATIENCE_S, SMALL, Worker, run

DELAY_US = 20_000


def bench(worker, *flags):
    usual = [*SMALL.flags(), "--timeout-ms", 1000 * PATIENCE_S, "--shapes=1x1", "--rounds=10", "--warmup=0"]
    return run("bench", worker.endpoint("tcp"), *usual, *flags)


def report_of(worker, *flags, status=0):
    done = bench(worker, "--json", *flags)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def fast():
    with Worker("--drafter", "null") as worker:
        yield worker


@pytest.fixture(scope="module")
def slow():
    with Worker("--drafter", "null", "--inject", f"delay={DELAY_US // 1000}") as worker:
        yield worker


def test_an_open_loop_counts_from_when_a_round_was_due(slow):
    (shape,) = report_of(slow, "--cadence-ms=1", "--open-loop", "--samples")["shapes"]
    assert all(time_us >= DELAY_US + i * (DELAY_US - 1000) for i, time_us in enumerate(shape["samples_us"]))
    assert shape["samples_us"][-1] == shape["total_us"]["max"]
    assert shape["late_rounds"] >= 9
    assert shape["rounds_per_s"] <= 1e6 / DELAY_US


def test_a_missed_rate_gets_a_remark(slow):
    assert "a second for 1000.0; --open-loop counts that delay" in bench(slow, "--cadence-ms=1").stdout
    assert "began late" not in bench(slow).stdout


def test_the_json_says_how_the_run_was_made(fast):
    report = report_of(fast, "--cadence-ms=0.5")
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(report["time"])
    assert 0 <= age.total_seconds() < 600
    assert run("--version").stdout == f"dsparkd {report['version']}\n"
    assert report["host"]["name"] == os.uname().nodename
    assert report["settings"]["cadence_ms"] == 0.5
    assert report["settings"]["spec"]["geometry"]["window"] == SMALL.window
    assert report["transport"] == "tcp"
    assert report["mtu_bytes"] >= 1500
    assert "samples_us" not in report["shapes"][0]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_only_a_slower_run_fails_the_gate(fast, slow, tmp_path, mark):
    baseline = tmp_path / "baseline.json"
    # Both baselines are a thousand times from what they are compared with, so that no load can turn the verdict.
    for scale, worker, status in [(0.001, slow, 44), (1000, fast, 0)]:
        report = report_of(slow)
        for bounds in report["shapes"][0]["range_us"].values():
            bounds[:] = [scale * bound for bound in bounds]
        baseline.write_text(mark + json.dumps(report, indent=2), newline="\r\n")
        compared = report_of(worker, "--baseline", baseline, status=status)["baseline"]
        assert [(line["quantile"], line["regressed"]) for line in compared] == [
            ("p50", status > 0),
            ("p99", status > 0),
        ]
        assert ("REGRESSED" in bench(worker, "--baseline", baseline).stdout) == (status > 0)


def test_a_baseline_needs_only_its_totals(slow, tmp_path):
    shape = {"shape": "1x1", "bytes": report_of(slow)["shapes"][0]["bytes"], "total_us": {"p50": 30, "p99": 1e9}}
    (tmp_path / "baseline.json").write_text(json.dumps({"shapes": [shape]}))
    compared = report_of(slow, "--baseline", tmp_path / "baseline.json", status=44)["baseline"]
    assert [line["regressed"] for line in compared] == [True, False]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda report: report["settings"].update(cadence_ms=5), "give --cadence-ms 5, without --open-loop"),
        (lambda report: report["shapes"][0].update(shape="2x2"), "none of these shapes"),
        (lambda report: report["shapes"][0].update(bytes=1), "use the same geometry"),
        (lambda report: report["shapes"][0].pop("total_us"), "is no baseline"),
    ],
)
def test_a_baseline_of_something_else_is_refused(fast, tmp_path, change, complaint):
    report = report_of(fast)
    change(report)
    (tmp_path / "baseline.json").write_text(json.dumps(report))
    assert complaint in report_of(fast, "--baseline", tmp_path / "baseline.json", status=1)["error"]


def test_the_plot_has_a_rising_curve_for_each_shape(fast, tmp_path):
    report_of(fast, "--shapes=ping", "--plot", tmp_path / "times.svg")
    curves = ElementTree.parse(tmp_path / "times.svg").findall("{*}polyline")
    assert len(curves) == 2
    for curve in curves:
        heights = [-float(point.split(",")[1]) for point in curve.get("points").split()]
        assert heights == sorted(heights)
        assert heights[0] < heights[-1]


def test_a_plot_that_cannot_be_written_loses_no_figures(fast, tmp_path):
    report = report_of(fast, "--plot", tmp_path / "absent" / "times.svg", status=1)
    assert "No such file" in report["error"]
    assert report["shapes"][0]["rounds"] == 10
