"""The CUDA path of the installed package. `scripts/test gpu` runs this; nothing else does."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from support import kernel_cases, model_cases, wire

import dsparkd
from dsparkd._rows import Staging
from dsparkd.torch_drafter import load
from dsparkd.torch_drafter.runner import CudaRunner

DEVICE = os.environ.get("DSPARK_DEVICE", "cuda")
KERNELS = "plain" if DEVICE == "cpu" else "triton"
PATIENCE_MS = 600_000
STEP_TIMES = Path(__file__).resolve().parents[2] / "bench" / "gpu" / "step_times.py"


@contextmanager
def worker(*flags):
    command = [sys.executable, "-m", "dsparkd", "serve", "--listen=127.0.0.1:0", "--spin-ms=2", *flags]
    with subprocess.Popen([*command, f"--step-timeout-ms={PATIENCE_MS}"], stdout=subprocess.PIPE) as process:
        try:
            ready = json.loads(process.stdout.readline())
            assert ready["ready"], ready
            yield f"tcp://127.0.0.1:{ready['port']}"
        finally:
            process.terminate()


@contextmanager
def client_of(endpoint):
    with dsparkd.Client(endpoint, deadline_ms=PATIENCE_MS, bulk_deadline_ms=PATIENCE_MS) as client:
        client.wait_ready()
        yield client


@contextmanager
def session_with(fixture, window, dtype):
    flags = (f"--drafter=torch:{fixture.folder}", f"--device={DEVICE}", f"--dtype={dtype}", f"--window={window}")
    with (
        worker(*flags, "--threads=1", *fixture.target_flags) as endpoint,
        wire.Session(wire.connect(endpoint), fixture.geometry(window)) as session,
    ):
        assert wire.frame_status(session.hello()) == wire.OK and session.stats()["device"].startswith(DEVICE)
        # Otherwise the self-check has failed, and the worker's log says why.
        assert session.stats()["kernels"] == KERNELS
        yield session


def random_rows(count, width):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count)).bfloat16()


def test_print_the_times_of_steps_at_the_shape_of_the_4b_drafter():
    """First, while nothing else uses the device."""
    report = subprocess.run([sys.executable, STEP_TIMES, DEVICE], stdout=subprocess.PIPE, text=True, check=False)
    print(report.stdout)
    assert report.returncode == 0 and f"{KERNELS} kernels" in report.stdout


@pytest.mark.parametrize("shape", kernel_cases.ATTENTION_SHAPES)
def test_attention_sees_just_its_range(shape):
    kernel_cases.check_attention(KERNELS, shape, DEVICE)


@pytest.mark.parametrize("logit_count", [50, 151936])
def test_draws_on_the_device_are_the_samplers(logit_count):
    kernel_cases.check_draws(KERNELS, logit_count, DEVICE)


def check_in_float32(name, window):
    fixture = model_cases.Fixture(name)
    with session_with(fixture, window, "float32") as session:
        for check in model_cases.CHECKS:
            check(session, fixture)


@pytest.fixture(scope="module")
def float32_runs(request):
    """Several at once, since a worker spends most of its time compiling kernels on one core."""
    chosen = [item.callspec.params["setup"] for item in request.session.items if "float32_runs" in item.fixturenames]
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as threads:
        yield {setup: threads.submit(check_in_float32, *setup) for setup in chosen}


@pytest.mark.parametrize("setup", model_cases.SETUPS, ids=str)
def test_a_fixture_in_float32(float32_runs, setup):
    float32_runs[setup].result()


def test_a_fixture_in_bfloat16():
    fixture = model_cases.Fixture("vanilla")
    with session_with(fixture, 40, "bfloat16") as session:
        model_cases.check_batched(session, fixture, model_cases.BFLOAT16)


@pytest.mark.skipif(DEVICE == "cpu", reason="only CUDA registers memory")
def test_uploads_work_after_a_registration_has_failed(caplog):
    runner, arena = CudaRunner(torch.device(DEVICE)), np.ones(1 << 20, np.uint8)
    runner.register(arena)
    runner.register(arena)  # CUDA refuses memory that it already has.
    with runner.running():
        assert torch.from_numpy(arena).to(DEVICE, non_blocking=True).sum() == len(arena)
    assert "could not register" in caplog.text


def draft(client, rows, first_pos):
    """One round, in which each request brings an equal share of the rows."""
    slots = np.arange(client.spec.geometry.max_slots)
    count = len(rows) // len(slots)
    if first_pos == 0:
        for slot in slots.tolist():
            client.admit(slot)
    client.append_batch(rows, slots, np.full_like(slots, first_pos), np.full_like(slots, count), slots * count)
    drafts = client.draft_batch(slots, slots)
    assert drafts.drafted.all()
    return drafts.ids.copy()


def test_the_batch_path_sends_the_bytes_of_a_tensor_on_the_device():
    rows = random_rows(256 * 4, 3 * 64)
    with worker("--hidden=64", "--max-slots=256", "--max-rows=1024") as endpoint:
        with client_of(endpoint) as client:
            from_device = draft(client, rows.to(DEVICE), 0)
        with client_of(endpoint) as client:
            from_host = draft(client, rows.view(torch.uint8).numpy(), 0)
    assert np.array_equal(from_device, from_host) and len(np.unique(from_host, axis=0)) == 256


def test_the_projection_on_the_device_is_that_on_the_host():
    drafter = load(str(model_cases.Fixture("vanilla").folder))
    project, rows = drafter.row_projection(), random_rows(1000, drafter.spec.geometry.row_bytes // 2)
    on_device = project(rows.to(DEVICE))
    on_host = torch.from_numpy(project(rows.view(torch.int16).numpy()).view(np.int16)).view(torch.bfloat16)
    assert on_device.device.type == torch.device(DEVICE).type
    # A GPU rounds the product to bfloat16 before the norm, so the two may be two roundings apart.
    torch.testing.assert_close(on_device.cpu(), on_host, rtol=2**-6, atol=1e-4)


def test_staging_waits_for_the_work_that_makes_the_rows():
    """In sizes that make its buffer grow and be used again, and from rows that are not contiguous."""
    staging = Staging()
    for count in (3, 5000, 1, 20000):
        rows = random_rows(count, 2560)
        on_device = rows.to(DEVICE)
        for _ in range(21):
            on_device = -on_device
        assert staging.to_host(on_device[:, 1:]).tobytes() == (-rows[:, 1:]).view(torch.int16).numpy().tobytes()
