"""`vllm serve` with the one flag, on three tensor-parallel ranks, asked by the `openai` client."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import openai
from on_cpu import ENGINE_ARGUMENTS, SMOL
from rig import Oracle, speculative_config
from transformers import AutoTokenizer

START_LIMIT_S = 500
MESSAGES = [{"role": "user", "content": "Name the planets of the solar system."}]


def flags(arguments):
    for name, value in arguments.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield json.dumps(value) if isinstance(value, dict) else str(value)


def wait_until_serving(client, server, log):
    deadline = time.monotonic() + START_LIMIT_S
    while True:
        assert server.poll() is None and time.monotonic() < deadline, log.read_text()
        with suppress(openai.APIConnectionError):
            return client.models.list()
        time.sleep(0.5)


def test_a_chat_request_is_drafted_and_the_log_has_the_figures(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "log"
    with Oracle(tmp_path) as oracle, log.open("w") as output:
        arguments = {"speculative_config": speculative_config(oracle), "tensor_parallel_size": 3, "port": port}
        command = [Path(sys.executable).with_name("vllm"), "serve", SMOL, "--host=127.0.0.1"]
        environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_LOG_STATS_INTERVAL": "0.001"}
        command += flags({**ENGINE_ARGUMENTS, **arguments})
        server = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        try:
            answer = tokenizer.decode(oracle.teach(prompt, 9))
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            wait_until_serving(client, server, log)
            reply = client.chat.completions.create(model=SMOL, messages=MESSAGES, temperature=0, max_tokens=9)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
        assert reply.choices[0].message.content == answer
        assert oracle.take_verdicts() == {"right": 3}
    assert (
        "dsparkd: rounds: drafted 1; short windows: 0; accepted length: 4.00 over 1 rounds; drafts v" in log.read_text()
    )
