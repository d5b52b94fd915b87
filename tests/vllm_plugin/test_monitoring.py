"""What an operator sees of a real `vllm serve`: its series in a real Prometheus, and its recording replayed."""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest
from on_cpu import ENGINE_ARGUMENTS
from rig import NUM_SPEC, Oracle, eventually, prompt_of, speculative_config
from test_serve import flags, wait_until_serving
from tiny import save_target

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def get(port, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}") as page:
        return page.read().decode()


@contextmanager
def running(command, log, **environment):
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env={**os.environ, **environment}, start_new_session=True
        )
    try:
        yield process
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Served:
    def __init__(self, oracle):
        self.oracle, self.port, self.log = oracle, free_port(), oracle.folder / "log"
        self.model, self.requests = str(oracle.folder / "target"), 0
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="none", max_retries=0)

    def complete(self, prompt, count):
        body = {"model": self.model, "prompt": prompt, "temperature": 0, "max_tokens": count, "ignore_eos": True}
        self.client.post("/completions", body=body, cast_to=object)
        self.requests += 1

    def series(self):
        samples = re.findall(r"^dsparkd_plugin_(\S+) (\S+)$", get(self.port, "/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in samples}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    save_target(folder / "target", initializer_range=0.3)
    with Oracle(
        folder, folder / "target", (1, 0), max_slots=8, flags=["--metrics=127.0.0.1:0", "--max-engines=2"]
    ) as oracle:
        served = Served(oracle)
        config = speculative_config(oracle, record=str(folder / "recording"), record_share=1)
        arguments = {**ENGINE_ARGUMENTS, "speculative_config": config, "skip_tokenizer_init": True, "port": served.port}
        command = [Path(sys.executable).with_name("vllm"), "serve", served.model, "--host=127.0.0.1", *flags(arguments)]
        with running(
            command, served.log, VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_LOG_STATS_INTERVAL="0.001"
        ) as server:
            wait_until_serving(served.client, server, served.log)
            yield served


@pytest.fixture(scope="module")
def programs():
    return Path(subprocess.check_output([ROOT / "scripts" / "fetch-prometheus"], text=True).strip())


def test_the_engines_own_page_counts_what_was_drafted_and_accepted(served):
    assert set(served.series().values()) == {0}
    prompt = prompt_of(40, 1)
    served.oracle.teach(prompt, 9)
    served.complete(prompt, 9)
    # The oracle does not know this one, so its drafts fall.
    served.complete(prompt_of(40, 2), 4)
    eventually(lambda: served.series()["verified_rounds_total"] == 5)
    series = served.series()
    assert (series["verified_drafts_total"], series["accepted_drafts_total"]) == (5 * NUM_SPEC, 2 * NUM_SPEC)
    for position in range(1, NUM_SPEC + 1):
        counts = [series[f'position_{kind}_total{{position="{position}"}}'] for kind in ("verified", "accepted")]
        assert counts == [5, 2]
    assert series['rounds_total{outcome="drafted"}'] >= 5 and series["undrafted_seconds_total"] > 0
    assert re.search(r"dsparkd: rounds: .*; gain: about \d+\.\d\dx", served.log.read_text())


def test_a_replay_gives_the_engines_accepted_length(served):
    """The oracle drafts only from right rows, and the last request hits a cached prefix."""
    prompt = prompt_of(70, 4)
    served.oracle.teach(prompt, 9)
    for _ in range(2):
        served.complete(prompt, 9)
    recording, command = served.oracle.folder / "recording", [sys.executable, "-m", "dsparkd", "replay", "--json"]
    eventually(lambda: len(list(recording.glob("*.safetensors"))) == served.requests)
    [replayed] = json.loads(subprocess.check_output([*command, recording, served.oracle.endpoint]))["workers"]
    eventually(lambda: served.series()["verified_rounds_total"] == replayed["rounds"])
    engines = 1 + served.series()["accepted_drafts_total"] / replayed["rounds"]
    assert engines > 2 and replayed["accepted_length"] == replayed["engines_rounds"]["accepted_length"] == engines


def test_every_query_of_the_dashboard_gives_a_number_and_the_alerts_name_real_series(served, programs, tmp_path):
    port, targets = free_port(), {"dsparkd": served.oracle.ready["metrics_port"], "vllm": served.port}
    jobs = [{"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{at}"]}]} for job, at in targets.items()]
    config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(DEPLOY / "alerts.yml")], "scrape_configs": jobs}
    (tmp_path / "config").write_text(json.dumps(config))
    command = [programs / "prometheus", f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]

    def has_numbers(expression):
        with suppress(OSError):
            query = urllib.parse.quote(expression.replace("$__rate_interval", "1m"))
            results = json.loads(get(port, f"/api/v1/query?query={query}"))["data"]["result"]
            return results and all(math.isfinite(float(result["value"][1])) for result in results)

    waiting = {panel["targets"][0]["expr"] for panel in json.loads((DEPLOY / "dashboard.json").read_text())["panels"]}
    rules = (DEPLOY / "alerts.yml").read_text()
    waiting |= set(re.findall(r"dsparkd_\w+", rules))
    for outcome in re.search(r'outcome=~"(.*?)"', rules)[1].split("|"):
        waiting.add(f'dsparkd_plugin_rounds_total{{outcome="{outcome}"}}')
    prompt = prompt_of(40, 3)
    served.oracle.teach(prompt, 9)

    def all_have_numbers():
        served.complete(prompt, 9)
        waiting.difference_update([*filter(has_numbers, waiting)])
        print("without numbers:", waiting)
        return not waiting

    with running([*command, f"--web.listen-address=127.0.0.1:{port}"], tmp_path / "log"):
        eventually(all_have_numbers)


def test_the_alert_rules_pass_their_own_tests(programs):
    subprocess.run([programs / "promtool", "test", "rules", DEPLOY / "alerts.test.yml"], check=True)
