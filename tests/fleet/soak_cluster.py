"""deploy/ against a real Kubernetes API server and a real Prometheus. `scripts/soak fleet` runs it."""

import json
import math
import subprocess
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from support.fleet import Engine
from support.monitor import get
from support.worker import ROOT, Worker, eventually

from dsparkd.plugin.options import Options

TOOLS, DEPLOY = ROOT / "build-cluster" / "bin", ROOT / "deploy"


@contextmanager
def running(program, *flags):
    with subprocess.Popen([TOOLS / program, *map(str, flags)], stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
def kubectl(tmp_path):
    key, tokens = tmp_path / "key.pem", tmp_path / "tokens"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True)
    tokens.write_text("token,tester,1,system:masters\n")
    server = ["--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={tmp_path}", f"--token-auth-file={tokens}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
    server += ["--service-account-issuer=https://issuer.invalid", "--service-cluster-ip-range=10.96.0.0/24"]

    def call(*arguments, **options):
        access = [
            "--server=https://127.0.0.1:6443",
            "--token=token",
            "--insecure-skip-tls-verify",
            f"--cache-dir={tmp_path}",
        ]
        return subprocess.run(
            [TOOLS / "kubectl", *access, *arguments], capture_output=True, text=True, check=False, **options
        )

    with running("etcd", f"--data-dir={tmp_path}/etcd"), running("kube-apiserver", *server):
        eventually(lambda: call("get", "namespace", "default").returncode == 0)
        yield call


def test_the_api_server_takes_the_manifests(kubectl):
    for manifest in DEPLOY.glob("*.yaml"):
        applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "--filename", manifest)
        assert applied.returncode == 0, applied.stderr
    misspelt = (DEPLOY / "pool.yaml").read_text().replace("minReadySeconds", "minReady")
    assert "unknown field" in kubectl("apply", "--validate=strict", "--filename=-", input=misspelt).stderr

    def stored(name):
        return json.loads(kubectl("get", name, "--output=json").stdout)["spec"]

    flag = stored("deployment/engine")["template"]["spec"]["containers"][0]["args"][-1]
    options = Options.parse(json.loads(flag.partition("=")[2])["speculator_options"])
    name, port = options.endpoint.split(":")
    service, pool = stored(f"service/{name}"), stored("deployment/dsparkd-pool")
    assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", int(port))
    labels = pool["template"]["metadata"]["labels"]
    assert service["selector"] == stored("pdb/dsparkd-pool")["selector"]["matchLabels"] == labels


def test_every_query_of_the_dashboard_about_workers_gives_a_number(tmp_path):
    """tests/vllm_plugin/test_monitoring.py has those about engines too."""

    def has_numbers(expression):
        query = urllib.parse.quote(expression.replace("$__rate_interval", "10s"))
        with suppress(ConnectionError, json.JSONDecodeError):
            answer = json.loads(get(9090, f"/api/v1/query?query={query}")[1])
            assert answer["status"] == "success", answer
            values = [float(series["value"][1]) for series in answer["data"]["result"]]
            return values and all(map(math.isfinite, values))

    stop = threading.Event()
    with Worker("--max-engines=2", "--metrics=127.0.0.1:0") as worker, ExitStack() as stack:
        job = {"job_name": "dsparkd", "static_configs": [{"targets": [f"127.0.0.1:{worker.ready['metrics_port']}"]}]}
        config = {
            "global": {"scrape_interval": "1s"},
            "rule_files": [str(DEPLOY / "alerts.yml")],
            "scrape_configs": [job],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        flags = (
            f"--config.file={tmp_path}/config",
            f"--storage.tsdb.path={tmp_path}",
            "--web.listen-address=127.0.0.1:9090",
        )
        stack.enter_context(running("prometheus", *flags))
        engines = [stack.enter_context(Engine(worker.endpoint(), name)) for name in ("one", 'a "strange\\ name')]
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop.set)
        for engine in engines:
            threads.submit(engine.run, 0.01, stop)
        for panel in json.loads((DEPLOY / "dashboard.json").read_text())["panels"]:
            if "dsparkd_plugin_" not in (expression := panel["targets"][0]["expr"]):
                eventually(lambda: has_numbers(expression))
