"""Tokens a second through `dsparkd.generate`, with `--drafter lookup` and with no drafter, and its confidences.

PYTHONPATH=build/python .venv/bin/python bench/lookup/run.py
"""

import argparse
import json
import os
import subprocess
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsparkd

ROOT = Path(__file__).resolve().parents[2]
LETTER = (
    "Dear Ms. Okafor, thank you for your letter of the third of March. We have recieved the two boxes of samples, and "
    "our laboratory will test them before the end of the month. If the results are good, we will order four hundred "
    "more. Please tell us whether your prices include delivery to our warehouse in Leeds."
)
CODE = """def average(values):
    if not values:
        raise ValueError("there are no values")
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
PROMPTS = {
    "edit or quote": [
        f"Correct the spelling in this letter, and change nothing else:\n\n{LETTER}",
        f"Repeat this text word for word:\n\n{LETTER}",
        f"Rename the function to mean, and show the whole code:\n\n```python\n{CODE}```",
    ],
    "other": ["Why is the sky blue?", "Write a short story about a lighthouse.", "How do I make a good cup of tea?"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(options.target, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.target)
    command = [ROOT / "build/dsparkd", "serve", "--drafter=lookup", "--listen=127.0.0.1:0", "--spin-ms=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as worker:
        try:
            assert worker.stdout
            with dsparkd.Client(f"127.0.0.1:{json.loads(worker.stdout.readline())['port']}") as client:
                client.wait_ready(30)
                print("| prompts | tokens/s alone | with lookup | ratio | ratio in CPU time | accepted length |")
                texts: list[tuple[int, list[int]]] = []
                for kind, prompts in PROMPTS.items():
                    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
                    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
                    figures, answers = compare(model, client, ids * options.repeats, options.new_tokens)
                    print(f"| {kind} | {figures} |")
                    texts += zip(map(len, ids), answers, strict=False)
                print_confidences(client, texts)
        finally:
            worker.terminate()
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def compare(
    model: torch.nn.Module, client: dsparkd.Client, prompts: list[list[int]], new_tokens: int
) -> tuple[str, list[list[int]]]:
    """The two take turns, prompt by prompt. The prefill is left out."""
    wall_s: Counter[bool] = Counter()
    cpu_s: Counter[bool] = Counter()
    tokens = rounds = 0
    texts = []
    for index, prompt in enumerate(prompts):
        answers = {}
        for drafts in (index % 2 == 0, index % 2 == 1):
            times: list[tuple[float, float]] = []
            answers[drafts] = dsparkd.generate(
                model,
                prompt,
                client if drafts else None,
                max_new_tokens=new_tokens,
                on_round=lambda _, times=times: times.append((time.perf_counter(), time.process_time())),
            )
            wall_s[drafts] += times[-1][0] - times[0][0]
            cpu_s[drafts] += times[-1][1] - times[0][1]
        if not torch.equal(answers[True].sequences, answers[False].sequences):
            raise SystemExit("the drafts changed the text")
        texts.append(answers[True].sequences[0].tolist())
        tokens += len(answers[False].rounds)
        rounds += len(answers[True].rounds)
    figures = [tokens / wall_s[False], tokens / wall_s[True], wall_s[False] / wall_s[True], cpu_s[False] / cpu_s[True]]
    return " | ".join(f"{figure:.2f}" for figure in [*figures, tokens / rounds]), texts


def print_confidences(client: dsparkd.Client, texts: list[tuple[int, list[int]]]) -> None:
    """Asks after every token of each answer, and counts the drafts up to the first that is wrong."""
    verdicts = []
    client.set_deadlines(5000, 5000)
    client.admit(0)
    for prompt_length, text in texts:
        for anchor in range(prompt_length, len(text)):
            client.append(0, 0, None, tokens=text[:anchor])
            (drafts,) = client.draft([dsparkd.Ask(0, text[anchor])])
            for token, confidence, truth in zip(drafts.ids, drafts.confidences, text[anchor + 1 :], strict=False):
                verdicts.append((confidence, token == truth))
                if token != truth:
                    break
    print("| drafts | mean confidence | right |")
    for low, high in pairwise([0, 0.6, 0.8, 0.9, 1]):
        if band := [verdict for verdict in verdicts if low < verdict[0] <= high]:
            print(f"| {len(band)} | " + " | ".join(f"{fmean(column):.2f}" for column in zip(*band, strict=True)) + " |")


if __name__ == "__main__":
    main()
