"""What `--weights int4` or `int8` costs on a real model: how often its drafts are bf16's, and the accepted lengths.

    PYTHONPATH=build/python .venv/bin/python bench/native/agreement.py TARGET DRAFTER_FOLDER

Answers the held-out prompts of the examples greedily: with each format, and with no drafter. Fails if a text differs.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsparkd
from dsparkd.engine import Generation
from dsparkd.engine.taps import Taps

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]
from prompts import HELD_OUT  # noqa: E402
from support.worker import Worker  # noqa: E402

PATIENCE_MS = 5000


@contextmanager
def client(folder: Path, weights: str) -> Iterator[dsparkd.Client]:
    flags = ("--drafter", f"dspark:{folder}", "--weights", weights, "--max-slots", 1, "--threads", 1, "--spin-ms", 0)
    with Worker(*flags, geometry=None) as worker:
        spec = dsparkd.Spec.from_json(worker.ready["spec"])
        with dsparkd.Client(worker.endpoint(), spec) as connected:
            connected.wait_ready(30)
            yield connected


def blocks_along(pair: dsparkd.Client, target: Any, result: Generation) -> list[list[int]]:
    """The drafts that a client gives at the start of each of the result's rounds."""
    text = result.sequences[0].tolist()
    with torch.inference_mode(), Taps(target, pair.spec.geometry.taps) as taps:
        target(result.sequences)
        rows = taps.take()[0]
    anchor_pos, blocks = len(text) - 1 - sum(len(each.tokens) for each in result.rounds), []
    pair.set_deadlines(PATIENCE_MS, PATIENCE_MS)
    for each in result.rounds:
        pair.admit(0)
        pair.append(0, 0, rows[:anchor_pos])
        (drafts,) = pair.draft([dsparkd.Ask(0, text[anchor_pos])])
        pair.release(0)
        if drafts.outcome != "drafted":
            raise RuntimeError(f"a round gave no drafts: {drafts.outcome}")
        blocks.append(drafts.ids.tolist())
        anchor_pos += len(each.tokens)
    return blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="a folder or a Hugging Face id")
    parser.add_argument("drafter", type=Path)
    parser.add_argument("--weights", choices=["int4", "int8"], default="int4")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.target)
    target = AutoModelForCausalLM.from_pretrained(arguments.target, dtype=torch.float32)

    with client(arguments.drafter, "bf16") as bf16, client(arguments.drafter, arguments.weights) as rounded:
        pairs = {"bf16": bf16, arguments.weights: rounded}
        options = {"max_new_tokens": arguments.max_new_tokens, "drafts": bf16.spec.geometry.num_spec}
        blocks: list[tuple[list[int], ...]] = []
        round_tokens: dict[str, list[int]] = {name: [] for name in pairs}
        for prompt in HELD_OUT:
            chat = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)["input_ids"]
            alone = dsparkd.generate(target, ids, None, **options)
            for name, pair in pairs.items():
                drafted = dsparkd.generate(target, ids, pair, **options)
                if not torch.equal(drafted.sequences, alone.sequences):
                    sys.exit(f"{name} changed the answer to {prompt!r}")
                round_tokens[name] += [len(each.tokens) for each in drafted.rounds]
                if pair is bf16:
                    blocks += zip(*(blocks_along(each, target, drafted) for each in pairs.values()), strict=True)

    print(f"All {len(HELD_OUT)} answers are the target's own, with either format.")
    for name, counts in round_tokens.items():
        print(f"{name}: accepted length {fmean(counts):.3f} over {len(counts)} rounds")
    print(f"The ratio is {fmean(round_tokens[arguments.weights]) / fmean(round_tokens['bf16']):.3f}")
    same = torch.tensor([block for block, _ in blocks]) == torch.tensor([block for _, block in blocks])
    print(f"In {len(blocks)} rounds on the same text, {arguments.weights} gave bf16's")
    for what, hits in {"first draft": same[:, 0], "draft at any position": same, "whole block": same.all(1)}.items():
        print(f"  {what:22} {hits.float().mean():.1%}")


if __name__ == "__main__":
    main()
