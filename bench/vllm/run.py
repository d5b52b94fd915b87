"""Accepted length through dsparkd, against vLLM's own `dspark` method on the same drafter and prompts.

scripts/test vllm tests/vllm_plugin/test_start.py    # installs vLLM
.venv-vllm/bin/python bench/vllm/run.py DRAFTER_FOLDER
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests" / "vllm_plugin"), str(ROOT / "examples")]

from on_cpu import ENGINE_ARGUMENTS, SMOL  # noqa: E402
from prompts import HELD_OUT  # noqa: E402

ANSWER_TOKENS = 64


class Run(NamedTuple):
    rounds: int
    accepted: int
    texts: list[str]


def decode(speculative: dict[str, Any]) -> Run:
    """Both methods are counted by vLLM's own metrics."""
    from vllm import LLM, SamplingParams

    arguments = {**ENGINE_ARGUMENTS, "max_num_seqs": len(HELD_OUT), "kv_cache_memory_bytes": 1 << 29}
    llm = LLM(SMOL, speculative_config=speculative, disable_log_stats=False, **arguments)
    chats = [[{"role": "user", "content": prompt}] for prompt in HELD_OUT]
    outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS), use_tqdm=False)
    counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    rounds, accepted = (counters[f"vllm:spec_decode_num_{name}"] for name in ("drafts", "accepted_tokens"))
    return Run(rounds, accepted, [output.outputs[0].text for output in outputs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafter", type=Path, help="a folder made by examples/train_drafter.py")
    drafter = parser.parse_args().drafter
    block = json.loads((drafter / "config.json").read_text())["block_size"]

    # vLLM's method has no window, so ours covers the whole request.
    command = [sys.executable, "-m", "dsparkd", "serve", "--listen=127.0.0.1:0", f"--drafter=dspark:{drafter}"]
    command += [f"--max-slots={len(HELD_OUT)}", f"--window={ENGINE_ARGUMENTS['max_model_len']}", "--spin-ms=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        assert worker.stdout is not None
        try:
            options = {"endpoint": f"127.0.0.1:{json.loads(worker.stdout.readline())['port']}", "deadline_ms": 60_000}
            options["drafts"] = block
            configs: list[dict[str, Any]] = [
                {"method": "dsparkd", "speculator_options": options},
                {"method": "dspark", "model": str(drafter), "num_speculative_tokens": block},
            ]
            with ProcessPoolExecutor(len(configs), max_tasks_per_child=1) as engines:
                ours, theirs = engines.map(decode, configs)
        finally:
            worker.terminate()

    lengths = [1 + run.accepted / run.rounds for run in (ours, theirs)]
    for name, run, length in zip(("dsparkd", "dspark"), (ours, theirs), lengths, strict=True):
        print(f"{name:8} {run.accepted} drafts accepted in {run.rounds} rounds: a length of {length:.3f}")
    print(f"ratio {lengths[0] / lengths[1]:.4f}; the texts are {'equal' if ours.texts == theirs.texts else 'unequal'}")


if __name__ == "__main__":
    main()
