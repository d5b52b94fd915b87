"""`dsparkd serve --drafter torch:...`, as an operator runs it."""

import json
import signal

import pytest
from support import checkpoint_edits, model_cases
from support.children import child_pid, has_ended
from support.model_cases import Fixture
from support.worker import Worker, run


def serve(source, geometry, *flags, **options):
    """Passes no flag that the checkpoint can supply, so a HELLO with `geometry` checks what it supplied."""
    worker = Worker(
        "--drafter", f"torch:{source}", "--threads=1", "--window", geometry.window, *flags, geometry=None, **options
    )
    worker.geometry = geometry
    return worker


def refusal(source, *flags):
    result = run("serve", "--listen", "127.0.0.1:0", "--drafter", f"torch:{source}", *flags, timeout=300)
    error = json.loads(result.stdout)["error"]
    assert (result.returncode, error["kind"]) == (1, "config")
    assert "Traceback" not in error["message"]
    return error["message"]


@pytest.mark.parametrize(("name", "window"), model_cases.SETUPS)
def test_drafts_are_those_of_the_reference_code(name, window):
    fixture = Fixture(name)
    with serve(fixture.folder, fixture.geometry(window), *fixture.target_flags) as worker:
        for number, check in enumerate(model_cases.CHECKS, 1):
            with worker.session(session_id=number) as session:
                check(session, fixture)


def test_flags_override_the_defaults():
    fixture = Fixture("vanilla")
    geometry = fixture.geometry(40, num_spec=3, max_slots=6, max_rows=250, identity="5a" * 32)
    flags = ["--num-spec=3", "--max-slots=6", "--max-rows=250", "--identity", geometry.identity, "--dtype=bfloat16"]
    with serve(fixture.folder, geometry, *flags, "--hidden=96") as worker, worker.session() as session:
        model_cases.check_batched(session, fixture, model_cases.BFLOAT16)
        assert session.stats()["dtype"] == "bfloat16"


def test_a_reload_keeps_the_child_unless_the_checkpoint_could_take_its_place(tmp_path):
    fixture = Fixture("vanilla")
    with Worker(f"--drafter=torch:{fixture.copy_to(tmp_path)}", geometry=None) as worker:
        for edit, cause in (
            (checkpoint_edits.configure(mask_token_id=5), "another geometry"),
            (checkpoint_edits.rewrite(checkpoint_edits.WEIGHTS, lambda data: data[:-100]), "cut off"),
        ):
            edit(tmp_path)
            worker.process.send_signal(signal.SIGHUP)
            worker.wait_for_log(f"the old one stays: .*{cause}")
        assert not has_ended(child_pid(worker))
        fixture.copy_to(tmp_path)
        worker.process.send_signal(signal.SIGHUP)
        child_pid(worker, 2)


def test_a_flag_that_contradicts_the_checkpoint_is_refused():
    assert "hidden 64 contradicts" in refusal(Fixture("vanilla").folder, "--hidden=64")


def test_a_broken_checkpoint_is_refused(tmp_path):
    edit, cause = checkpoint_edits.BROKEN["cut-off weights"]
    edit(Fixture("vanilla").copy_to(tmp_path))
    assert cause in refusal(tmp_path)
