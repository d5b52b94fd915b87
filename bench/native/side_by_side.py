"""Times steps of the native drafter, of its peers and of two floors, at the shape of DeepSeek's 4B drafter.

    .venv/bin/python bench/native/side_by_side.py [FOLDER]

FOLDER gets a checkpoint of random weights (2.8 GB) unless it has one. Each drafter runs in a `dsparkd serve` of its
own, and a step's time is its round trip over loopback TCP. The contenders take turns, so that they share any noise.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import ggml_peer
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support import wire
from support.worker import BUILD, Worker

HIDDEN, INTERMEDIATE, LAYERS, HEADS, KEY_HEADS, HEAD_DIM = 2560, 9728, 5, 32, 8, 128
VOCABULARY, MASK_TOKEN, RANK, BLOCK, TAPS, WINDOW = 151936, 151669, 256, 7, (1, 9, 17, 25, 33), 128
LONG_WINDOW = 2048
GEOMETRY = wire.Geometry(HIDDEN, TAPS, WINDOW, BLOCK, VOCABULARY, MASK_TOKEN, max_slots=4, max_rows=4 * WINDOW)

LONG = f"native-int4, context {LONG_WINDOW}"
DRAFTERS = {
    "native-bf16": ["dspark", "--weights", "bf16"],
    "native-int8": ["dspark", "--weights", "int8"],
    "native-int4": ["dspark", "--weights", "int4"],
    "torch-bf16": ["torch", "--dtype", "bfloat16"],
    "torch-float32": ["torch", "--dtype", "float32"],
}


@dataclass(frozen=True)
class Step:
    requests: int
    new_rows: int


# A decode round brings the rows of the old anchor and of the accepted drafts: 4 is a usual number.
STEPS = {"1 request": Step(1, 4), "4 requests": Step(4, 4), "128-row prefill": Step(1, WINDOW)}


def tensor_shapes() -> dict[str, tuple[int, ...]]:
    layer = {
        "input_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN),
        "self_attn.k_proj": (KEY_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.v_proj": (KEY_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
        "self_attn.q_norm": (HEAD_DIM,),
        "self_attn.k_norm": (HEAD_DIM,),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    }
    weights = {
        "embed_tokens": (VOCABULARY, HIDDEN),
        "fc": (HIDDEN, len(TAPS) * HIDDEN),
        "hidden_norm": (HIDDEN,),
        **{f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()},
        "norm": (HIDDEN,),
        "lm_head": (VOCABULARY, HIDDEN),
        "markov_head.markov_w1": (VOCABULARY, RANK),
        "markov_head.markov_w2": (VOCABULARY, RANK),
        "confidence_head.proj": (1, HIDDEN + RANK),
    }
    return {f"{name}.weight": shape for name, shape in weights.items()} | {"confidence_head.proj.bias": (1,)}


def count_weights(*name_parts: str) -> int:
    return sum(math.prod(shape) for name, shape in tensor_shapes().items() if any(part in name for part in name_parts))


def products(step: Step) -> list[ggml_peer.Product]:
    """A step's matrix products, with all of its rows in each."""
    new_rows, block_rows = step.requests * step.new_rows, step.requests * BLOCK
    rows = {"fc.": [new_rows], "k_proj": [new_rows + block_rows], "v_proj": [new_rows + block_rows]}
    rows |= {"_proj.": [block_rows], "lm_head": [block_rows], "markov_w2": [step.requests] * BLOCK}
    counts = {name: next((rows[part] for part in rows if part in name), []) for name in tensor_shapes()}
    return [ggml_peer.Product(name, count) for name in counts for count in counts[name]]


def multiply_adds(step: Step) -> int:
    return sum(rows * math.prod(tensor_shapes()[weights]) for weights, rows in products(step))


def random_bf16(random: np.random.Generator, count: int) -> bytes:
    """Magnitudes from 1/128 to 1/32, of either sign."""
    return (np.frombuffer(random.bytes(2 * count), "<u2") & 0x80FF | 0x3C00).tobytes()


def write_checkpoint(folder: Path) -> None:
    header, end = {}, 0
    for name, shape in tensor_shapes().items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    with (folder / "model.safetensors").open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in tensor_shapes().items():
            count = math.prod(shape)
            file.write(b"\x80\x3f" * count if "norm" in name else random_bf16(random, count))
    config = {
        "architectures": ["Qwen3DSparkModel"],
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "head_dim": HEAD_DIM,
        "vocab_size": VOCABULARY,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "target_layer_ids": TAPS,
        "block_size": BLOCK,
        "mask_token_id": MASK_TOKEN,
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


class Engine:
    """Keeps every slot's window full, and times steps."""

    def __init__(self, worker: Worker, session: wire.Session) -> None:
        self._pid, self._session, self._window = worker.process.pid, session, session.geometry.window
        self._rows = random_bf16(np.random.default_rng(1), WINDOW * HIDDEN * len(TAPS))
        self._anchors = [self._window] * session.geometry.max_slots
        for slot, first in itertools.product(range(len(self._anchors)), range(0, self._window, WINDOW)):
            session.step([wire.Entry(slot, 1, first, WINDOW, first + WINDOW, flags=0)], self._rows)

    def time_ms(self, step: Step) -> float:
        entries = []
        for slot in range(step.requests):
            self._anchors[slot] += step.new_rows
            entries.append(wire.Entry(slot, 1, self._anchors[slot] - step.new_rows, step.new_rows, self._anchors[slot]))
        message = self._session.step_message(entries, self._rows[: step.requests * step.new_rows * GEOMETRY.row_bytes])
        start = time.perf_counter()
        reply = self._session.link.call(message)
        taken_ms = 1000 * (time.perf_counter() - start)
        if wire.frame_status(reply) or any(
            draft.status or draft.window_rows != self._window for draft in wire.drafts(reply)
        ):
            raise RuntimeError("a step failed")
        return taken_ms

    def peak_mb(self) -> float:
        """The worker's own: a PyTorch drafter's weights are in its child."""
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


@contextmanager
def engine(drafter: str, folder: Path, threads: int, geometry: wire.Geometry = GEOMETRY) -> Iterator[Engine]:
    kind, *options = DRAFTERS[drafter]
    # No spinning: a waiting worker must leave the cores to the one whose turn it is.
    flags = ["--drafter", f"{kind}:{folder}", *options, "--threads", threads, "--spin-ms", 0]
    with Worker(*flags, "--step-timeout-ms", 60_000, geometry=geometry) as worker, worker.session() as session:
        yield Engine(worker, session)


@contextmanager
def floors(threads: int) -> Iterator[dict[str, Callable[[Step], float]]]:
    once_bytes, markov_bytes = 2 * count_weights("fc.", "_proj.", "lm_head"), 2 * count_weights("markov_w2")
    command = [str(word) for word in (BUILD / "native_floors", threads, once_bytes, markov_bytes, BLOCK)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def time_ms(request: str) -> float:
            assert process.stdin and process.stdout
            print(request, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        time_ms("read")  # It answers once it has found its best way of reading.
        yield {
            "plain read": lambda _: time_ms("read"),
            "plain multiply-adds": lambda step: time_ms(f"multiply {multiply_adds(step)}"),
        }


def race(contenders: dict[str, Callable[[], float]], rounds: int, budget_s: float) -> dict[str, list[float]]:
    """A slow contender drops out when it has had three turns and used up the budget."""
    times_ms: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, time_ms in contenders.items():
            if turn < 3 or sum(times_ms[name]) < 1000 * budget_s:
                time.sleep(0.05)  # Lets the last contender's threads stop spinning.
                times_ms[name].append(time_ms())
    return times_ms


def time_peer(peer: ggml_peer.Peer, step: Step) -> float:
    return peer.time_ms(products(step))


def report(medians: dict[str, dict[str, float]]) -> None:
    print(f"| median, ms | {' | '.join(medians)} |\n| --- |{' ---: |' * len(medians)}")
    one = medians["1 request"]
    for name in one:
        print(f"| {name} | {' | '.join(f'{step[name]:.1f}' if name in step else '' for step in medians.values())} |")
    print()
    if "native-int4" not in one:
        return
    print(f"- int4 over the plain read, 1 request: {one['native-int4'] / one['plain read']:.2f}")
    for title, step in medians.items():
        if peers := [time_ms for name, time_ms in step.items() if name.startswith("ggml")]:
            print(f"- int4 over ggml's best, {title}: {step['native-int4'] / min(peers):.2f}")
    print(f"- int4 with a context of {LONG_WINDOW} over one of {WINDOW}: {one[LONG] / one['native-int4']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=BUILD / "checkpoint-4b")
    parser.add_argument("--ggml", nargs="*", choices=ggml_peer.TYPES, default=list(ggml_peer.TYPES))
    parser.add_argument("--drafters", nargs="*", choices=DRAFTERS, default=list(DRAFTERS)[:3])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--budget-s", type=float, default=4, help="for each contender and kind of step")
    arguments = parser.parse_args()
    os.environ.setdefault("PYTHONPATH", str(BUILD / "python"))
    os.environ.setdefault("DSPARKD_PYTHON", sys.executable)
    if not (arguments.folder / "config.json").exists():
        write_checkpoint(arguments.folder)

    with ExitStack() as stack:
        timers = stack.enter_context(floors(arguments.threads))
        engines = {
            name: stack.enter_context(engine(name, arguments.folder, arguments.threads)) for name in arguments.drafters
        }
        timers |= {name: each.time_ms for name, each in engines.items()}
        shapes = {weights: tensor_shapes()[weights] for weights, _ in products(Step(1, 1))}
        for name in arguments.ggml:
            timers[f"ggml {name}"] = partial(time_peer, ggml_peer.Peer(name, shapes, arguments.threads))
        long = replace(GEOMETRY, window=LONG_WINDOW, max_slots=1)
        long_engine = stack.enter_context(engine("native-int4", arguments.folder, arguments.threads, long))
        medians: dict[str, dict[str, float]] = {}
        for title, step in STEPS.items():
            contenders = timers | ({LONG: long_engine.time_ms} if step == Step(1, 4) else {})
            timed = {name: partial(timer, step) for name, timer in contenders.items()}
            times_ms = race(dict(timed), arguments.rounds, arguments.budget_s)
            medians[title] = {name: statistics.median(times) for name, times in times_ms.items()}
        report(medians)
        for name, each in engines.items():
            if name.startswith("native"):
                print(f"- {name}: peak resident memory {each.peak_mb():.0f} MB")


if __name__ == "__main__":
    main()
