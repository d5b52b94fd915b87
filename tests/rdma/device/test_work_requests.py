"""What the two ends ask of the verbs, as the preloaded spy counts it."""

import pytest
from support.rdma import SCHEMES, SPIED_ON, Engine, spy_counts, start_worker

ROUNDS = 20
CALLS = ROUNDS + 3  # With SPEC, HELLO and GOODBYE.


@pytest.mark.parametrize(("scheme", "per_round"), [("rdma", 2), ("o1rdma", 3)])
def test_work_requests_per_round(scheme, per_round):
    with start_worker(env=SPIED_ON) as worker, Engine(worker.endpoint(scheme), env=SPIED_ON) as engine:
        engine.wait_for_link()
        engine.draft(ROUNDS)
    served, client = spy_counts(worker.log), spy_counts(engine.log)
    # One more receive waits for the next request.
    assert served["sends"] + served["receives"] == per_round * CALLS + 1
    assert served["send_calls"] == served["signalled_sends"] == CALLS
    assert served["inline_sends"] >= served["sends"] - 1  # The spec may be too long.
    assert client["sends"] == client["receives"] == CALLS


def test_a_completion_between_the_last_poll_and_arming_is_not_slept_on():
    """One end at a time arms so slowly that the other's message comes first."""
    slow = {**SPIED_ON, "VERBS_SPY_ARM_DELAY_MS": "100"}
    logs = []
    for worker_env, engine_env, scheme in zip([slow, None], [None, slow], SCHEMES, strict=True):
        worker = start_worker("--spin-ms", 0, "--delay-ms", 20, env=worker_env)
        with worker, Engine(worker.endpoint(scheme), spin_ms=0, env=engine_env) as engine:
            engine.wait_for_link()
            engine.draft(10)
        logs.append(worker.log if worker_env else engine.log)
    for counts in map(spy_counts, logs):
        assert counts["late_completions"] > 0
        assert counts["blind_sleeps"] == 0


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_end_sets_its_service_level_and_inlines_only_what_was_granted(scheme):
    stingy = {**SPIED_ON, "VERBS_SPY_NO_INLINE": "1"}
    worker = start_worker("--service-level", 3, env=stingy)
    with worker, Engine(worker.endpoint(scheme) + "?sl=5", env=stingy) as engine:
        engine.wait_for_link()
        engine.draft(2)
    served, client = spy_counts(worker.log), spy_counts(engine.log)
    assert (served["service_level"], client["service_level"]) == (3, 5)
    assert served["inline_sends"] < served["sends"]
