"""`dsparkd serve --drafter torch:...`, as an operator runs it."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import checkpoint_edits, model_cases
from support.model_cases import Fixture
from support.worker import Worker, run

COMMIT = "c" * 40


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
    with serve(fixture.folder, fixture.geometry(window)) as worker:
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


def test_a_flag_that_contradicts_the_checkpoint_is_refused():
    assert "hidden 64 contradicts" in refusal(Fixture("vanilla").folder, "--hidden=64")


def test_a_broken_checkpoint_is_refused(tmp_path):
    edit, cause = checkpoint_edits.BROKEN["cut-off weights"]
    edit(Fixture("vanilla").copy_to(tmp_path))
    assert cause in refusal(tmp_path)


def hub_handler(folder, requests):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            file = folder / self.path.rsplit("/", 1)[1]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(content))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    return Handler


def test_a_hub_id_is_fetched_from_one_commit(tmp_path):
    fixture, requests = Fixture("vanilla"), []
    folder = fixture.copy_to(tmp_path / "repository")
    checkpoint_edits.shard(folder)
    geometry = fixture.geometry(32, identity=model_cases.identity(folder))
    with ThreadingHTTPServer(("127.0.0.1", 0), hub_handler(folder, requests)) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        home = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
        env = {**os.environ, **home, "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        try:
            with serve("owner/drafter", geometry, env=env) as worker, worker.session() as session:
                model_cases.check_alone(session, fixture)
        finally:
            hub.shutdown()
    assert {path.split("/")[4] for path in requests if "safetensors" in path} == {COMMIT}
