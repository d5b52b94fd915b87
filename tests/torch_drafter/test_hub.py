"""Hub ids on both real drafters, against a hub on loopback."""

import hashlib
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import checkpoint_edits, model_cases
from support.model_cases import Fixture
from support.worker import PATIENCE_S, Worker, run

COMMIT = "c" * 40
on_both_drafters = pytest.mark.parametrize("kind", ["dspark", "torch"])


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if not self.path.startswith("/owner/"):
            self.send_error(404)
            return b""
        self.server.requests.append(self.path)
        _, _, repository, _, _, name = self.path.split("/")
        file = self.server.repositories[repository] / name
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
        content = self.do_HEAD()
        for byte in content[: self.server.slow_s if self.path.endswith(".safetensors") else 0]:
            self.wfile.write(bytes([byte]))
            content = content[1:]
            time.sleep(1)
        self.wfile.write(content)


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.repositories, server.slow_s = [], {}, 0
        home = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        server.env = {**os.environ, **home, **address}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def serve(kind, env, *flags):
    return Worker("--drafter", f"{kind}:owner/drafter", "--threads=1", "--window=40", *flags, geometry=None, env=env)


@on_both_drafters
def test_a_sharded_drafter_and_its_named_target_load_and_then_load_offline(kind, hub, tmp_path):
    fixture = Fixture("speculators_dspark")
    folder = fixture.copy_to(tmp_path / "repository")
    checkpoint_edits.configure(speculators_config={"verifier": {"name_or_path": "owner/target"}})(folder)
    for each in (folder, folder / "target"):
        checkpoint_edits.shard(each)
    hub.repositories |= {"drafter": folder, "target": folder / "target"}
    for offline in "01":
        with serve(kind, hub.env | {"HF_HUB_OFFLINE": offline}) as worker:
            worker.geometry = fixture.geometry(40, identity=model_cases.identity(folder, fixture.target))
            with worker.session() as session:
                model_cases.check_alone(session, fixture)
    assert {path.split("/")[4] for path in hub.requests if "safetensors" in path} == {COMMIT}
    assert len({path for path in hub.requests if path.startswith("/owner/target/") and "-of-" in path}) == 1


def test_of_a_target_with_an_mtp_head_only_the_shards_of_the_head_and_the_tables_are_fetched(hub):
    fixture = Fixture("deepseek_v3_mtp")
    hub.repositories["drafter"] = fixture.folder
    with serve("torch", hub.env, *fixture.flags()) as worker:
        worker.geometry = fixture.geometry(40)
        with worker.session() as session:
            model_cases.check_alone(session, fixture)
    shards = {file.name for file in fixture.folder.glob("model-*")} - set(fixture.index["unneeded_shards"])
    assert {path.split("/")[-1] for path in hub.requests if "-of-" in path} == shards


def test_a_download_shows_its_own_progress_and_is_off_the_load_clock(hub, tmp_path):
    paused = tmp_path / "cache/models--owner--drafter/blobs/another-programs.incomplete"
    paused.parent.mkdir(parents=True)
    paused.write_bytes(bytes(2 << 20))
    os.utime(paused, (0, 0))
    hub.repositories["drafter"], hub.slow_s = Fixture("rnn").folder, PATIENCE_S // 2 + 2
    with serve("torch", hub.env, f"--load-timeout-s={PATIENCE_S // 2}") as worker:
        worker.wait_for_log(r"downloading owner/drafter/model.safetensors: 0 MiB", count=2)
    assert paused.exists() and "HTTP Request" not in worker.log


def test_inspect_fetches_only_the_config(hub):
    hub.repositories["drafter"] = Fixture("zlab_plain").folder
    assert "not checked" in run("inspect", "owner/drafter", env=hub.env).stdout
    assert {path.rsplit("/", 1)[1] for path in hub.requests} == {"config.json"}


def test_a_repository_that_is_not_cached_says_so_offline(hub):
    assert "did not deliver its config.json" in run("inspect", "a/b", env=hub.env | {"HF_HUB_OFFLINE": "1"}).stderr
