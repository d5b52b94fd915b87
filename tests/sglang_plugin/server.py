"""A real SGLang server, used only through its command line, its environment and HTTP."""

import json
import multiprocessing
import os
import re
import signal
import socket
import string
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import requests
import tokenizers
import transformers
from rig import NUM_SPEC, PATIENCE_S, Oracle, eventually, prompt_of
from tiny import save_target

DEPTH = 4
# Out of order, since SGLang gives them in ascending order. With the embedding and the final norm.
TAPS = (2, -1, DEPTH, 0)
ON_CPU = (
    *("--host=127.0.0.1", "--device=cpu", "--dtype=float32", "--attention-backend=torch_native"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
    *("--sleep-on-idle", "--context-length=256", "--max-total-tokens=2048"),
)

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["preloaded", __name__])

# The code that a server's process runs.
FORKED = "import preloaded, sglang, sys; preloaded.launch_server()"
AS_TYPED = "import os, sys; os.execv(sys.executable, [sys.executable, '-m', 'sglang.launch_server', *sys.argv[1:]])"


def forked_after(statement):
    return FORKED.replace("; ", f"; {statement}; ")


def run(launch, arguments, environment, log):
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv[1:] = arguments
    os.environ.update(environment, HF_HUB_OFFLINE="1")
    # A server that is killed leaves its sockets behind.
    os.environ["TMPDIR"] = tempfile.tempdir = str(log.parent)
    exec(launch, {})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Refused(Exception):
    """The server has ended. This holds its log."""


class Server:
    """With a fixed number of drafts by default, since the times of a busy CPU would otherwise decide it."""

    def __init__(self, model, worker, *flags, launch=FORKED, environment=None, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._log, self._passes, self._hold = (Path(self._folder.name, name) for name in ("log", "passes", "hold"))
        self._log.touch()
        self._passes.touch()
        port, self._passes_taken, self._short_windows = free_port(), 0, 0
        self.url = f"http://127.0.0.1:{port}"
        arguments = [f"--model-path={model}", f"--port={port}", f"--nccl-port={free_port()}", *ON_CPU]
        arguments += ["--speculative-algorithm", "DSPARKD", *flags]
        environment = {
            "DSPARKD_ENDPOINT": worker.endpoint,
            "DSPARKD_OPTIONS": json.dumps({"deadline_ms": 1000 * PATIENCE_S, "drafts": NUM_SPEC, **options}),
            "CPU_SHIM_FOLDER": self._folder.name,
            # Otherwise each rank wants a NUMA node.
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join([",".join(map(str, os.sched_getaffinity(0)))] * ranks_of(flags)),
            **(environment or {}),
        }
        self._process = processes.Process(target=run, args=(launch, arguments, environment, self._log))
        self._process.start()

    def __enter__(self):
        try:
            while "ready to roll" not in self.log():
                self._process.join(0.05)
                if not self._process.is_alive():
                    raise Refused(self.log())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        print(self.log())
        self._folder.cleanup()

    def log(self):
        return self._log.read_text(errors="replace")

    def post(self, route, **body):
        reply = requests.post(f"{self.url}/{route}", json=body, timeout=PATIENCE_S)
        assert reply.ok, reply.text
        return reply

    def outputs(self, prompts, count, request=None, **sampling):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True, **sampling}
        replies = self.post("generate", input_ids=prompts, sampling_params=sampling, **(request or {})).json()
        return [{"ids": reply["output_ids"], "text": reply.get("text"), **reply["meta_info"]} for reply in replies]

    def answers(self, prompts, count, **sampling):
        return [output["ids"] for output in self.outputs(prompts, count, **sampling)]

    def series(self):
        page = requests.get(f"{self.url}/metrics", timeout=PATIENCE_S).text
        return {name: float(value) for name, value in re.findall(r"^dsparkd_plugin_(\S+) (\S+)$", page, re.MULTILINE)}

    def take_short_windows(self):
        taken, self._short_windows = self._short_windows, self.series()["short_windows_total"]
        return self._short_windows - taken

    def take_widths(self):
        """The tokens that each request ran, for each verifying pass of the target since the last call."""
        taken, self._passes_taken = self._passes_taken, len(lines := self._passes.read_text().splitlines())
        return [int(line) for line in lines[taken:]]

    @contextmanager
    def held_at(self, length, call, *arguments, **named):
        """Makes the call, and has the target stand still once a text is so long. Gives the call's future."""
        self._hold.symlink_to(str(length))
        with ThreadPoolExecutor(1) as pool:
            try:
                future = pool.submit(call, *arguments, **named)
                eventually(lambda: self._hold.with_name("held").exists() or future.done())
                assert not future.done(), future.result()
                yield future
            finally:
                self._hold.unlink()
        self._hold.with_name("held").unlink()


def ranks_of(flags):
    return next((int(flag.partition("=")[2]) for flag in flags if flag.startswith("--tp-size=")), 1)


def save_chat_target(folder, model_type="llama", vocab_size=10_000, **config):
    """Each token is a character, and the first are ASCII."""
    config = {"num_hidden_layers": DEPTH, "initializer_range": 0.3, **config}
    target = save_target(folder, model_type, vocab_size, **config)
    characters = ["\0\1\2" + string.printable, *map(chr, range(0x4E00, 0x4E00 + vocab_size))]
    vocabulary = {character: token for token, character in enumerate("".join(characters)[:vocab_size])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="\2", chat_template=template).save_pretrained(
        folder
    )
    return target


class Judge(Oracle):
    """The oracle, for an engine that may run a step beyond a request's end, and draft for it after the reply."""

    def __init__(self, folder, model, taps=TAPS, **options):
        super().__init__(folder, model, taps, **options)
        self._last_prompt = prompt_of(1, 0)
        self.teach(self._last_prompt, 2)

    def teach(self, prompt, count, answer=None, spoils_second_drafts=False):
        folder, self.folder = self.folder, Path(tempfile.mkdtemp(dir=self.folder))
        answer = super().teach(prompt, count + 2 * (NUM_SPEC + 1), answer)[:count]
        if spoils_second_drafts:
            (path,) = self.folder.iterdir()
            # Anchors then lie two tokens apart, and each is found in only one of the copies.
            for offset, text in ((0, dict(np.load(path))), (2, dict(np.load(path)))):
                text["tokens"][len(prompt) + offset :: 4] = 7
                np.savez(path.with_stem(f"{path.stem}-{offset}"), **text)
            path.unlink()
        # The drafter must not find half a file.
        for path in list(self.folder.iterdir()):
            path.rename(folder / path.name)
        self.folder = folder
        return answer

    def verdicts_on(self, server):
        """The kinds since the last call. A last request, which is "right", waits for the rounds before it."""
        server.answers([self._last_prompt], 2)
        return set(self.take_verdicts())
