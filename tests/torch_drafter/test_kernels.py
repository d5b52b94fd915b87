"""The plain kernels, and the GPU's in Triton's interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from support import interpreter, kernel_cases, model_cases


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function of `support`, given by name, in a process whose Triton interprets."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda name, *args, **options: process.submit(interpreter.call, name, *args, **options).result()


@pytest.mark.parametrize(("name", "window"), [setup for setup in model_cases.SETUPS if setup != ("vanilla", 32)])
def test_the_gpus_path_gives_the_reference_drafts(interpreted, name, window):
    interpreted("emulated_gpu.check_every_case", name, window)


@pytest.mark.parametrize("name", ["speculators_eagle31", "qwen35_moe_mtp", "deepseek_v3_mtp", "deepseek_v41_dspark"])
def test_the_gpus_path_serves_the_other_families_without_a_wait(interpreted, name):
    interpreted("emulated_gpu.check_every_case", name, 40, count=2)


def test_the_gpus_path_passes_its_self_check_and_a_fixture_in_bfloat16(interpreted):
    interpreted("emulated_gpu.check_every_case", "vanilla", 32, torch.bfloat16, model_cases.BFLOAT16, self_check=True)


@pytest.mark.parametrize(
    "check", [model_cases.check_mixed_step, model_cases.check_non_finite_rows, model_cases.check_sampled]
)
def test_padded_and_replayed_stages_keep_requests_apart(interpreted, check):
    interpreted("emulated_gpu.check_through_the_wire", "speculators_dspark", check)


@pytest.mark.parametrize("shape", kernel_cases.ATTENTION_SHAPES)
@pytest.mark.parametrize("kernels", ["plain", "triton"])
def test_attention_sees_just_its_range(interpreted, kernels, shape):
    interpreted("kernel_cases.check_attention", kernels, shape)


@pytest.mark.parametrize("logit_count", [50, 5000])
@pytest.mark.parametrize("kernels", ["plain", "triton"])
def test_draws_on_the_device_are_the_samplers(interpreted, kernels, logit_count):
    interpreted("kernel_cases.check_draws", kernels, logit_count)
