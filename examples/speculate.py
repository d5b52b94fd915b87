"""Answers a prompt with a target model and a dsparkd worker, marks the accepted drafts, and compares the speed.

python examples/speculate.py "Why is the sky blue?"
python examples/speculate.py --endpoint tcp://HOST:18620    # with a worker that is running already
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from prompts import HELD_OUT
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsparkd
from dsparkd.engine import Round

DOWNLOAD_TIMEOUT_S = 7200
MARK = "\033[32m{}\033[0m" if sys.stdout.isatty() else "[{}]"


@contextmanager
def worker(args: argparse.Namespace) -> Iterator[str]:
    """The endpoint of the worker that was named, or else of one started here."""
    if args.endpoint:
        yield args.endpoint
        return
    command = [sys.executable, "-m", "dsparkd", "serve", "--max-slots", "1", "--drafter"]
    if args.drafter == "lookup":
        command += ["lookup"]
    else:
        command += [f"torch:{args.drafter}", "--device", args.device, "--window", str(args.window)]
        command += ["--load-timeout-s", str(DOWNLOAD_TIMEOUT_S)]
    command += [] if args.num_spec is None else ["--num-spec", str(args.num_spec)]
    # The worker shares this machine with the target, so it must not spin on a core between rounds.
    command += ["--listen", "127.0.0.1:0", "--spin-ms", "0"]
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout is not None
            ready = json.loads(process.stdout.readline() or "{}")
            if not ready.get("ready"):
                sys.exit("the worker did not start; its log is above")
            yield f"127.0.0.1:{ready['port']}"
        finally:
            process.terminate()


class Printer:
    """Prints an answer as it grows."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.tokens: list[int] = []
        self.printed = 0

    def __call__(self, latest: Round) -> None:
        self.write(latest.tokens[: latest.accepted], MARK)
        self.write(latest.tokens[latest.accepted :], "{}")

    def write(self, tokens: Sequence[int], style: str) -> None:
        self.tokens += tokens
        # A token can end in the middle of a character.
        text = self.tokenizer.decode(self.tokens, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
        if fresh := text[self.printed :]:
            print(style.format(fresh), end="", flush=True)
            self.printed = len(text)


def summarize(label: str, rounds: Sequence[Round]) -> None:
    if not rounds:
        return
    tokens = sum(len(each.tokens) for each in rounds)
    draft_ms, target_ms = sum(each.draft_ms for each in rounds), sum(each.target_ms for each in rounds)
    print(
        f"{label}: {tokens} tokens, accepted length {tokens / len(rounds):.2f}, "
        f"{1000 * tokens / (draft_ms + target_ms):.1f} tokens/s "
        f"(a round: worker {draft_ms / len(rounds):.1f} ms, target {target_ms / len(rounds):.1f} ms)"
    )


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["Write a Python function that merges two sorted lists."])
    parser.add_argument("--held-out", action="store_true", help="answer the held-out prompts of prompts.py instead")
    parser.add_argument("--target", default="Qwen/Qwen3-4B", help="a folder or a Hugging Face id")
    parser.add_argument("--drafter", default="deepseek-ai/dspark_qwen3_4b_block7", help="the same, or lookup")
    parser.add_argument("--endpoint", help="a running worker; by default one is started for --drafter")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--window", type=int, default=128, help="the positions that a trained drafter sees")
    parser.add_argument("--num-spec", type=int, help="drafts in a round; by default the drafter's block size")
    parser.add_argument("--drafts", type=int, help="how many of them to verify; by default those that pay")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    drafted: list[Round] = []
    alone: list[Round] = []
    with worker(args) as endpoint, dsparkd.Client(endpoint, max_slots=1, sampled=args.temperature > 0) as client:
        client.wait_ready(30)
        tokenizer = AutoTokenizer.from_pretrained(args.target)
        dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
        target: Any = AutoModelForCausalLM.from_pretrained(args.target, dtype=dtype)
        target.to(args.device)
        options = {"max_new_tokens": args.max_new_tokens, "temperature": args.temperature, "drafts": args.drafts}
        for prompt in HELD_OUT if args.held_out else args.prompts:
            print(f"\n> {prompt}\n")
            chat = [{"role": "user", "content": prompt}]
            # DeepSeek trained its drafters on answers without a thinking part.
            inputs: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)
            ids = inputs["input_ids"]
            drafted += dsparkd.generate(target, ids, client, on_round=Printer(tokenizer), **options).rounds
            print()
            alone += dsparkd.generate(target, ids, None, **options).rounds
    print(f"\nAccepted drafts look {MARK.format('like this')}.")
    summarize("with drafting", drafted)
    summarize("without      ", alone)


if __name__ == "__main__":
    try:
        main()
    except (dsparkd.ConfigError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
