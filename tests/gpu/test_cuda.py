"""The CUDA path of the installed package. `scripts/test gpu` runs this; nothing else does."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support import model_cases, wire

import dsparkd
from dsparkd.torch_drafter.runner import CudaRunner

DEVICE = os.environ.get("DSPARK_DEVICE", "cuda")
PATIENCE_MS = 600_000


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
        worker(*flags, *fixture.target_flags) as endpoint,
        wire.Session(wire.connect(endpoint), fixture.geometry(window)) as session,
    ):
        assert wire.frame_status(session.hello()) == wire.OK and session.stats()["device"].startswith(DEVICE)
        yield session


@pytest.mark.parametrize(("name", "window"), model_cases.SETUPS)
def test_a_fixture_in_float32(name, window):
    fixture = model_cases.Fixture(name)
    with session_with(fixture, window, "float32") as session:
        for check in model_cases.CHECKS:
            check(session, fixture)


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
    rows = torch.randn(256 * 4, 3 * 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with worker("--hidden=64", "--max-slots=256", "--max-rows=1024") as endpoint:
        with client_of(endpoint) as client:
            from_device = draft(client, rows.to(DEVICE), 0)
        with client_of(endpoint) as client:
            from_host = draft(client, rows.view(torch.uint8).numpy(), 0)
    assert np.array_equal(from_device, from_host) and len(np.unique(from_host, axis=0)) == 256
