"""A real worker with the oracle, and a real engine that drafts through it."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import numpy as np
import torch
from on_cpu import ENGINE_ARGUMENTS, SMOL
from transformers import AutoModelForCausalLM

from dsparkd.engine.taps import Taps

PATIENCE_S = 120
NUM_SPEC, WINDOW = 3, 48
# Out of order, since vLLM gives its tensors in ascending order. With the embedding, the last layer and the final norm.
TAPS = (19, -1, 30, 29, 9)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Worker:
    """The installed `dsparkd serve`. It keeps its port from one start to the next."""

    def __init__(self, *flags, **environment):
        self._flags, self._environment, self.port = flags, environment, 0
        self.start()

    def start(self):
        command = [sys.executable, "-m", "dsparkd", "serve", f"--listen=127.0.0.1:{self.port}", "--spin-ms=0"]
        command += ["--step-timeout-ms=600000", "--log-level=warn", *map(str, self._flags)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, **self._environment})
        self.ready = json.loads(self._process.stdout.readline())
        self.port = self.ready["port"]
        self.endpoint = f"127.0.0.1:{self.port}"

    def kill(self):
        self._process.kill()
        self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Oracle(Worker):
    def __init__(self, folder, model=SMOL, taps=TAPS, max_slots=4, tolerance=0.01, vocab_size=None, flags=()):
        self.folder, self._taps, self._taught = folder, taps, 0
        self._target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        config = self._target.config
        super().__init__(
            "--drafter=python:oracle:make",
            *(f"--hidden={config.hidden_size}", f"--taps={','.join(map(str, taps))}", "--noise-token=0"),
            *(f"--vocab-size={vocab_size or config.vocab_size}", f"--window={WINDOW}", f"--num-spec={NUM_SPEC}"),
            f"--max-slots={max_slots}",
            *flags,
            ORACLE_FOLDER=str(folder),
            ORACLE_TOLERANCE=str(tolerance),
        )

    @torch.inference_mode()
    def teach(self, prompt, count, answer=None):
        """Gives the greedy answer of transformers, `count` tokens long, unless one is given."""
        if answer is None:
            options = {"do_sample": False, "max_new_tokens": count + NUM_SPEC + 1, "eos_token_id": None}
            answer = self._target.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        tokens = [*prompt, *answer]
        with Taps(self._target, self._taps, len(tokens)) as taps:
            self._target(torch.tensor([tokens]))
            rows = taps.take()[0].float().numpy()
        self._taught += 1
        np.savez(self.folder / f"{self._taught}.npz", tokens=tokens, rows=rows)
        return answer[:count]

    def take_verdicts(self):
        path = self.folder / "verdicts"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return Counter(map(json.loads, lines))


def speculative_config(worker, *, config=None, **options):
    """With a fixed number of drafts, since the times of a busy CPU would otherwise decide it."""
    patience = {"deadline_ms": 1000 * PATIENCE_S, "connect_timeout_ms": 1000 * PATIENCE_S}
    options = {"endpoint": worker.endpoint, **patience, "drafts": NUM_SPEC, **options}
    return {"method": "dsparkd", "speculator_options": options, **(config or {})}


class Engine:
    def __init__(self, speculative, model=SMOL, connected=True, **arguments):
        from vllm import LLM

        self.llm = LLM(model, speculative_config=speculative, **{**ENGINE_ARGUMENTS, **arguments})
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.runner = self.core.model_executor.driver_worker.worker.model_runner
        self.drafting = self.runner.speculator.drafting
        self.client = self.drafting.core.client
        if connected:
            self.client.wait_ready(PATIENCE_S)

    def take_figures(self):
        self.drafting.flush()
        self.drafting.core.finish_round()
        return self.drafting.core.take_figures()

    def outputs(self, prompts, count, **sampling):
        requests = [prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(requests, greedy(count, **sampling), use_tqdm=False)

    def answers(self, prompts, count, **sampling):
        return [list(output.outputs[0].token_ids) for output in self.outputs(prompts, count, **sampling)]

    @contextmanager
    def stepping(self, prompt, count):
        """Gives a function that runs one step and returns the answer so far. Leaving aborts what is left."""
        engine, answer = self.llm.llm_engine, []
        engine.add_request("stepped", {"prompt_token_ids": prompt}, greedy(count))

        def step():
            for output in engine.step():
                answer[:] = output.outputs[0].token_ids
            return answer

        yield step
        engine.abort_request(["stepped"])


def greedy(count, **sampling):
    from vllm import SamplingParams

    return SamplingParams(**{"temperature": 0, "max_tokens": count, "ignore_eos": True, **sampling})


def prompt_of(length, seed):
    """Tokens that share no block with those of another seed."""
    return np.random.default_rng(seed).integers(1000, 9000, length).tolist()
