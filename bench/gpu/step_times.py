"""python step_times.py [DEVICE]

Times steps of the 4B drafter's shape on full windows, beside the two floors: a plain read of the bytes that the step
needs, and its arithmetic at the rate of one large matrix product. On `cpu` it tries itself on a small model.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import workload
from numpy.typing import NDArray

from dsparkd.torch_drafter.drafter import checked_path
from dsparkd.torch_drafter.loading import runner_for
from dsparkd.torch_drafter.model import Model
from dsparkd.torch_drafter.pipeline import Pipeline
from dsparkd.torch_drafter.runner import Runner

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 512, "head_dim": 16}
READ_BYTES = 1 << 30


def median_ms(runner: Runner, work: Callable[[], object]) -> float:
    """As the host sees it, with the wait for the device."""
    times_ms = []
    for _ in range(3 if runner.device.type == "cpu" else 30):
        start = time.perf_counter()
        with runner.running():
            work()
        times_ms.append(1000 * (time.perf_counter() - start))
    return statistics.median(times_ms)


def rates_per_ms(runner: Runner, dtype: torch.dtype, side: int) -> tuple[float, float]:
    """Of bytes read, and of multiply-adds."""
    with runner.running():
        values = torch.randn(READ_BYTES // 4, device=runner.device)
        matrix = torch.randn(side, side, device=runner.device, dtype=dtype)
    # Several in a row, so that the launch and the wait hardly count.
    read_ms = median_ms(runner, lambda: [values.sum() for _ in range(4)]) / 4
    return READ_BYTES / read_ms, side**3 / median_ms(runner, lambda: matrix @ matrix)


def multiply_adds_per_request(model: Model) -> int:
    assert model.markov_head is not None
    block = sum(weight.numel() for part in (model.layers, model.lm_head) for weight in part.parameters())
    attention = model.layers[0].self_attn
    mixing = len(model.layers) * 2 * workload.WINDOW * attention.q_proj.out_features
    row = model.fc.weight.numel() + len(model.layers) * 2 * attention.k_proj.weight.numel()
    return workload.DRAFTS * (block + mixing + model.markov_head.markov_w2.weight.numel()) + workload.NEW_ROWS * row


def print_profile(work: Callable[[], object]) -> None:
    with torch.profiler.profile() as profile:
        work()
    print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=12, max_name_column_width=60))


def main(device: str) -> None:
    runner, on_cpu = runner_for(device), device == "cpu"
    dtype = torch.float32 if on_cpu else torch.bfloat16
    read_rate, product_rate = rates_per_ms(runner, dtype, 512 if on_cpu else 8192)
    model = workload.random_model(runner.device, dtype, **(SMALL if on_cpu else {}))
    geometry = workload.geometry_for(model, max(workload.BATCHES))
    rows: NDArray[np.uint8] = workload.random_rows(geometry)
    runner.register(rows.reshape(-1))
    kernels, make_compiler = checked_path(model, geometry, runner)
    with runner.running():
        pipeline = Pipeline(model, geometry, runner, kernels, make_compiler())
        for layer in pipeline.cache.layers:  # A GPU runs faster on zeros than on real values.
            for pool in layer:
                pool[1:].normal_()

    print(f"\n{'a small model on the CPU' if on_cpu else torch.cuda.get_device_name(device)}, {kernels.name} kernels")
    print(
        "| full windows | greedy, ms | sampled, ms | plain read, ms | arithmetic, ms | greedy over the higher floor |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    steps = {}
    for batch in (
        batch for batch in workload.BATCHES if pipeline.cache.page_table[:batch].size <= pipeline.cache.capacity_pages
    ):
        for sampled in (False, True):
            requests = workload.decode_round(pipeline, [workload.WINDOW] * batch, sampled)
            arguments = (rows[: workload.NEW_ROWS * batch], requests, workload.MAX_MODEL_LEN)
            steps[batch, sampled] = partial(pipeline.step, *arguments)
        greedy_ms, sampled_ms = (median_ms(runner, steps[batch, sampled]) for sampled in (False, True))
        read_ms = (workload.needed_weight_bytes(model) + workload.live_cache_bytes(model, requests)) / read_rate
        product_ms = batch * multiply_adds_per_request(model) / product_rate
        figures = (greedy_ms, sampled_ms, read_ms, product_ms, greedy_ms / max(read_ms, product_ms))
        print(f"| {batch} |", " | ".join(f"{figure:.2f}" for figure in figures), "|", flush=True)
    for batch, sampled in (min(steps), max(steps)):
        print(f"\nWhere the time of {batch} {'sampled' if sampled else 'greedy'} goes:")
        print_profile(steps[batch, sampled])


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda")
