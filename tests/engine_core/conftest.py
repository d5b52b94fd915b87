import pytest
from support.toy_engine import Checker
from support.worker import PATIENCE_S

import dsparkd

PATIENT = {"deadline_ms": 1000 * PATIENCE_S, "spin_ms": 0}


@pytest.fixture
def drafter():
    return Checker()


@pytest.fixture
def worker(drafter):
    with dsparkd.Worker(drafter, spin_ms=0) as served:
        yield served
        drafter.running.set()


@pytest.fixture
def client(worker):
    with dsparkd.Client(worker.endpoint, **PATIENT) as connected:
        connected.wait_ready(PATIENCE_S)
        yield connected
